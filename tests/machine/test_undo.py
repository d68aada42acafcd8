"""`step(..., undo=...)`: what is undone, when, how often, and what happens next."""

import itertools
import os

import pytest

from celery_idem import (
    PER_CALL,
    Batch,
    FlowError,
    IdempotentTask,
    InProgress,
    ResultUnavailable,
    RetryPolicy,
    chain,
    find_jobs,
    get_job,
    group,
    idempotent_task,
    step,
)
from celery_idem.api.flows import Compiler
from celery_idem.model.rows import Phase
from celery_idem.runtime.calls import always_new
from celery_idem.runtime.sending import send

from ..support import ledger, shop
from ..support.faults import DAY, assert_consistent, assert_empties, rival_at
from ..support.ledger import set_flag, until
from ..support.shop import charge, critical, effects, mail, paid, refund, reserve, ship, whole_order
from ..support.tasks import broken, callback
from .test_states import begin, fragile

local_stores = pytest.mark.stores("memory", "redis", "postgres")
UNDONE = ["charge", "reserve", "release", "refund"]
SHIPPED = ["charge", "reserve", "ship"]


def job_of(name):
    return get_job(ledger.read(f"try {name}")[-1].id)


def being_refunded(local, flow):
    """Send a flow that cannot ship, and stop when its refund is waiting."""
    set_flag("ship refuses")
    refund.pause()
    job = flow.delay()
    local.drain()
    set_flag("ship refuses", False)
    refund.resume()
    return job


def test_a_failed_chain_undoes_its_steps_last_first_and_charges_again_when_resent(site, local):
    set_flag("ship refuses")
    job = critical(1).delay()
    local.drain()
    assert (effects(1), repr(job.result)) == (UNDONE, "ValueError('ship')")
    assert critical(1).delay() == job
    local.drain()
    set_flag("ship refuses", False)
    job.retry()
    local.drain()
    assert (effects(1), job.state) == (UNDONE * 2 + SHIPPED, "SUCCESS")
    assert_empties(site, local)


@local_stores
def test_an_undo_receives_its_steps_result_and_comes_before_on_failure(local):
    set_flag("ship refuses")
    chain(step(charge.si(1), undo=callback.s("undo")), ship.si(1), on_failure=callback.s("alert")).delay()
    local.drain()
    assert ledger.values("undo") == [f"charge-{ledger.read('charge')[0].key}"]
    assert [entry.what for entry in ledger.read()][-2:] == ["undo", "alert"]


@local_stores
def test_revoking_a_chain_undoes_even_the_step_that_was_running(local):
    reserve.pause()
    job = critical(1).delay()
    local.drain()
    end = begin(local, list(job.members())[1])
    job.revoke()
    assert local.drain() == 0
    end()
    local.drain()
    assert (effects(1), job.state) == (["charge", "release", "refund"], "REVOKED")


@local_stores
def test_a_chain_that_has_succeeded_is_final(local):
    set_flag("mail refuses")
    job = whole_order(1).delay()
    local.drain()
    job.revoke()
    local.drain()
    assert (effects(1), job.state) == ([*SHIPPED, "audit"], "REVOKED")


@local_stores
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_undo_is_retried_and_one_that_fails_is_visible_and_can_be_retried_or_resolved(local, by_hand):
    set_flag("ship refuses")
    set_flag("refund is down")
    job = critical(1).delay()
    local.drain()
    undo = job_of("refund")
    assert (job.state, type(job.result), undo.state) == ("FAILURE", FlowError, "FAILURE")
    assert undo.id in str(job.result)
    assert len(ledger.read("try refund")) == 3
    with pytest.raises(InProgress):
        charge(1)
    with pytest.raises(InProgress):
        job_of("charge").resolve()
    set_flag("refund is down", False)
    undo.resolve() if by_hand else undo.retry()
    local.drain()
    assert (effects(1), repr(job.result)) == (UNDONE[:3] if by_hand else UNDONE, "ValueError('ship')")
    charge(1)
    assert effects(1).count("charge") == 2


@local_stores
@pytest.mark.parametrize("forgotten", [False, True])
def test_retrying_a_chain_whose_undo_failed_finishes_the_undo_first(local, forgotten):
    set_flag("ship refuses")
    set_flag("refund refuses")
    job = critical(1).delay()
    local.drain()
    set_flag("ship refuses", False)
    set_flag("refund refuses", False)
    if forgotten:
        job_of("refund").forget()
    job.retry()
    local.drain()
    assert (effects(1), job.state) == (UNDONE + SHIPPED, "SUCCESS")


@local_stores
@pytest.mark.parametrize("how", ["retry the chain", "retry the step", "send the chain", "send another chain"])
def test_whoever_wants_an_undone_step_waits_for_the_undo_and_charges_again(local, how):
    job = being_refunded(local, chain(paid(1), ship.si(1)))
    {
        "retry the chain": job.retry,
        "retry the step": job_of("ship").retry,
        "send the chain": chain(paid(1), ship.si(1)).delay,
        "send another chain": chain(paid(1), group(ship.si(1))).delay,
    }[how]()
    local.drain()
    assert effects(1) == ["charge", "refund", "charge", "ship"]


@local_stores
def test_a_failed_step_that_is_retried_never_overtakes_the_new_charge(local):
    job = being_refunded(local, chain(paid(1), ship.si(1)))
    local.drain()
    charge.pause()
    job.retry()
    job_of("ship").retry()
    assert local.drain() == 0
    charge.resume()
    local.drain()
    assert effects(1) == ["charge", "refund", "charge", "ship"]


@local_stores
def test_retrying_a_step_with_an_unknown_outcome_charges_again_first(local):
    local.crash(fragile)
    job = chain(paid(1), fragile.si("f")).delay()
    local.drain()
    get_job(ledger.read("work")[0].id).retry()
    local.drain()
    order = [entry.what for entry in ledger.read() if not entry.what.startswith("try")]
    assert (order, job.get()) == (["charge", "work", "refund", "charge", "work"], "f")


@local_stores
@pytest.mark.parametrize("later", [lambda: chain(paid(1), mail.si(1)), lambda: charge.si(1)], ids=["chain", "call"])
def test_what_is_revoked_while_it_waits_for_an_undo_does_not_charge(local, later):
    being_refunded(local, chain(paid(1), ship.si(1)))
    assert later().delay().revoke()
    local.drain()
    assert effects(1) == ["charge", "refund"]


@local_stores
@pytest.mark.parametrize("when", ["before", "while it waits", "after it ran"])
def test_a_step_that_someone_else_relied_on_is_not_undone_even_a_month_later(local, when):
    if when == "before":
        charge(1)
    set_flag("ship refuses")
    job = chain(paid(1), ship.si(1).set(countdown=30 * DAY)).delay()
    if when == "after it ran":
        local.drain()
    if when != "before":
        charge.delay(1)
    local.drain()
    local.advance(20 * DAY)
    local.drain()
    local.advance(11 * DAY)
    local.drain()
    assert (effects(1), type(job.result)) == (["charge"], FlowError)
    assert "Not undone, because someone else has relied on it: store.charge" in str(job.result)


@local_stores
def test_a_step_is_undone_even_after_its_own_record_was_pruned(local):
    set_flag("ship refuses")
    chain(paid(1), ship.si(1).set(countdown=30 * DAY)).delay()
    for _ in range(3):
        local.drain()
        local.advance(20 * DAY)
    assert effects(1) == ["charge", "refund"]


@local_stores
def test_equal_undo_calls_run_once_for_each_run_that_they_undo(local):
    set_flag("ship refuses")
    refund.pause()
    jobs = [chain(step(charge.si(n), undo=refund.si("pool")), ship.si(n)).delay() for n in range(3)]
    local.drain()
    refund.resume()
    local.drain()
    assert effects("pool") == ["refund"] * 3
    assert [repr(job.result) for job in jobs] == ["ValueError('ship')"] * 3


@local_stores
@pytest.mark.parametrize(("by_hand", "expected"), [(0, ["refund", "charge", "refund"]), (1, ["charge", "refund"])])
def test_a_refund_by_hand_counts_as_the_undo_only_if_it_came_after_the_charge(local, by_hand, expected):
    set_flag("ship refuses")
    chain(paid(1), ship.si(1).set(countdown=100)).delay()
    if by_hand:
        local.drain()
    refund(1)
    local.drain()
    local.advance(101)
    local.drain()
    assert effects(1) == expected


@idempotent_task
def opaque(order):
    return object()


@idempotent_task
def refund_payment(payment, order=None):
    ledger.note("refund", payment)


@local_stores
def test_a_call_that_cannot_get_the_result_before_it_never_runs_without(local):
    set_flag("ship refuses")
    undone = chain(step(opaque.si(1), undo=refund_payment.s(1)), ship.si(1)).delay()
    stopped = chain(opaque.si(2), refund_payment.s(2)).delay()
    local.drain()
    list(stopped.members())[1].retry()
    undone.retry()
    local.drain()
    assert not ledger.read("refund")
    assert (type(undone.result), type(stopped.result)) == (FlowError, ResultUnavailable)


@local_stores
def test_a_send_that_is_delivered_twice_restarts_a_chain_once(local):
    being_refunded(local, chain(paid(1), ship.si(1)))
    set_flag("ship refuses")
    order = Compiler(local.engine, always_new).spec(chain(paid(1), ship.si(1)))
    for _ in range(2):
        send(local.engine, [order])  # The first gives the order its stamp.
        local.drain()
    assert effects(1) == ["charge", "refund"] * 2


@idempotent_task(ttl=0)
def restock(order):
    ledger.note("release", order)


@local_stores
def test_an_undo_with_ttl_0_runs_once_also_when_the_chain_is_retried_meanwhile(local):
    set_flag("ship refuses")
    restock.pause()
    job = chain(step(reserve.si(1), undo=restock.si(1)), ship.si(1)).delay()
    local.drain()
    set_flag("ship refuses", False)
    job.retry()
    restock.resume()
    local.drain()
    assert effects(1) == ["reserve", "release", "reserve", "ship"]


@local_stores
def test_a_chain_that_takes_a_charge_as_it_is_undone_either_keeps_it_or_pays_again(local):
    outcomes = set()
    for point in itertools.count():
        job = chain(paid(point), reserve.si(point).set(countdown=100)).delay()
        local.drain()
        doomed = list(job.members())[1]
        with rival_at(local.engine.store, point, chain(charge.si(point), ship.si(point)).delay) as overtaken:
            doomed.forget()
        if not overtaken:
            chain(charge.si(point), ship.si(point)).delay()
        assert_consistent(local.engine.store)
        local.drain()
        outcomes.add(tuple(effects(point)))
        if not overtaken:
            break
    assert outcomes == {("charge", "ship"), ("charge", "refund", "charge", "ship")}


def test_a_chain_killed_at_each_point_of_its_undo_refunds_once_and_charges_again_before_it_ships(site):
    site.configure({"lease": 5}, imports=[shop.__name__])
    workers = [site.worker(concurrency=1, wait=False, env={"IDEM_TEST_MORTAL": "commit publish"}) for _ in range(2)]
    for worker in workers:
        site.await_ready(worker)
    moments, jobs = ledger.folder() / "moments", []
    set_flag("ship refuses")
    for order in itertools.count(1):
        moments.write_bytes(b"")
        set_flag(f"die-at-{order}")
        set_flag("counting")
        jobs.append(chain(paid(order), ship.si(order)).delay())
        assert repr(jobs[-1].get(60, propagate=False)) == "ValueError('ship')"
        set_flag("counting", False)
        set_flag(f"die-at-{order}", False)
        assert effects(order) == ["charge", "refund"]
        if order not in ledger.values("died"):
            break
    assert len(ledger.read("died")) >= 6

    # And with the whole worker gone in the middle of the refund.
    set_flag("refund hangs")
    jobs.append(chain(paid(0), ship.si(0)).delay())
    pid = until(lambda: [entry for entry in ledger.read("try refund") if entry.value == 0])[0].pid
    next(worker for worker in workers if worker.pid == os.getpgid(pid)).kill()
    set_flag("refund hangs", False)
    assert repr(jobs[-1].get(60, propagate=False)) == "ValueError('ship')"

    set_flag("ship refuses", False)
    for order in range(len(jobs)):
        chain(paid(order), ship.si(order)).delay().get(60)
        assert effects(order) == ["charge", "refund", "charge", "ship"]


@idempotent_task(key="order_id")
def set_status(order_id, status):
    ledger.note("status", status)


@local_stores
def test_an_undo_may_have_the_key_of_its_own_step(site, local):
    set_flag("ship refuses")
    job = chain(step(set_status.si(1, "paid"), undo=set_status.si(1, "open")), ship.si(1)).delay()
    local.drain()
    assert (job.state, ledger.values("status")) == ("FAILURE", ["paid", "open"])
    set_flag("ship refuses", False)
    job.retry()
    local.drain()
    assert (job.state, ledger.values("status")) == ("SUCCESS", ["paid", "open", "paid"])
    assert_empties(site, local)


@local_stores
def test_a_step_that_failed_with_an_undone_result_is_not_left_to_be_retried(site, local):
    job = chain(step(charge.si(1), undo=refund.si(1)), broken.s()).delay()
    local.drain()
    set_flag("mended")
    job.retry()
    local.drain()
    assert (job.state, find_jobs(state="FAILURE").retry()) == ("SUCCESS", 0)
    assert_empties(site, local)


@local_stores
@pytest.mark.parametrize("nest", [lambda last: last, group, chain])
def test_a_retry_of_all_failures_leaves_a_chain_alone_that_was_revoked_after_it_failed(site, local, nest):
    set_flag("ship refuses")
    job = chain(step(charge.si(1), undo=refund.si(1)), nest(ship.si(1))).delay()
    local.drain()
    job.revoke()
    set_flag("ship refuses", False)
    assert (job.state, find_jobs(state="FAILURE").retry()) == ("REVOKED", 0)
    job.retry()
    local.drain()
    assert effects(1) == ["charge", "refund", "charge", "ship"]
    assert_empties(site, local)


@local_stores
@pytest.mark.parametrize("nest", [lambda last: last, group])
def test_a_retry_of_all_failures_does_not_ship_for_an_undone_chain_that_was_forgotten(local, nest):
    set_flag("ship refuses")
    flow = chain(step(charge.si(1), undo=refund.si(1)), nest(ship.si(1)))
    job = flow.delay()
    local.drain()
    job.forget()
    set_flag("ship refuses", False)
    assert (find_jobs(state="FAILURE").retry(), local.drain()) == (0, 0)
    flow.delay()
    local.drain()
    assert effects(1) == ["charge", "refund", "charge", "ship"]


@local_stores
def test_a_retry_of_all_failures_leaves_a_chain_alone_that_was_revoked_while_its_step_ran(site, local):
    ship.pause()
    job = chain(paid(1), ship.si(1)).delay()
    local.drain()
    end = begin(local, list(job.members())[1])
    job.revoke()
    end(Phase.FAILED)
    ship.resume()
    local.drain()
    assert (job.state, find_jobs(state="FAILURE").retry()) == ("REVOKED", 0)
    assert effects(1) == ["charge", "refund"]
    assert_empties(site, local)


@local_stores
@pytest.mark.parametrize("nest", [lambda last: last, group, chain])
def test_an_inner_flow_for_an_undone_result_leaves_its_failed_step_to_the_next(site, local, nest):
    flow = chain(paid(1), chain(callback.s(), nest(broken.si("ship"))))
    flow.delay()
    local.drain()
    set_flag("mended")
    job = flow.delay()
    local.drain()
    assert (job.state, effects(1)) == ("SUCCESS", ["charge", "refund", "charge"])
    assert_empties(site, local)


@local_stores
def test_a_step_whose_outcome_is_unknown_keeps_its_undo_when_its_flow_is_sent_again(site, local):
    @site.app.task(base=IdempotentTask, shared=False, key="order", on_crash="fail")
    def pay(order, card):
        ledger.note("pay", card)

    local.crash(pay)
    for card in ("first", "second"):
        job = chain(step(pay.si(1, card), undo=callback.si(card, "refund")), broken.si("ship")).delay()
        local.drain()
    next(job.members()).resolve(None)
    local.drain()
    assert ledger.values("pay") == ledger.values("refund") == ["first"]


@local_stores
def test_the_batch_for_an_undone_result_is_not_left_to_be_retried(site, local):
    @site.app.task(base=IdempotentTask, shared=False)
    def ship_all(payment):
        with Batch() as batch:
            batch.add(broken.si(payment))

    job = chain(paid(1), ship_all.s()).delay()
    local.drain()
    set_flag("mended")
    job.retry()
    local.drain()
    assert (job.state, find_jobs(state="FAILURE").count()) == ("SUCCESS", 0)
    assert_empties(site, local)


@local_stores
@pytest.mark.parametrize("mend", ["resolve", "send"])
def test_a_nested_chain_does_not_ship_what_the_chain_round_it_has_refunded(site, local, mend):
    job = chain(paid(1), chain(broken.si("pack"), ship.si(1))).delay()
    local.drain()
    set_flag("mended")
    next(iter(find_jobs(task=broken))).resolve() if mend == "resolve" else broken.delay("pack")
    local.drain()
    assert (effects(1), job.state) == (["charge", "refund"], "FAILURE")
    job.retry()
    local.drain()
    assert (effects(1), job.state) == (["charge", "refund", "charge", "ship"], "SUCCESS")
    assert_empties(site, local)


@local_stores
def test_a_revoked_step_that_its_retried_chain_comes_back_to_repeats_no_call(site, local):
    @site.app.task(base=IdempotentTask, shared=False, key=PER_CALL)
    def notify():
        ledger.note("notify", None)

    @site.app.task(base=IdempotentTask, shared=False, key="order", retry=RetryPolicy(attempts=1))
    def pack(payment, order):
        notify.delay()
        ledger.note("pack", payment)
        if len(ledger.read("pack")) == 1:
            raise ValueError

    job = chain(paid(1), chain(pack.s(order=1))).delay()
    local.drain()
    [failed] = find_jobs(task=pack)
    assert failed.revoke() and failed.retry()
    local.drain()
    assert (job.state, len(set(ledger.values("pack"))), len(ledger.read("notify"))) == ("SUCCESS", 2, 1)


@local_stores
def test_an_undone_step_that_opened_a_batch_runs_again(site, local):
    @site.app.task(base=IdempotentTask, shared=False)
    def reserve_all():
        ledger.note("reserve all")
        with Batch() as batch:
            batch.add(callback.si(len(ledger.read("reserve all"))))

    job = chain(step(reserve_all.si(), undo=callback.si("release all")), broken.si("ship")).delay()
    local.drain()
    set_flag("mended")
    job.retry()
    local.drain()
    assert (ledger.values("callback"), job.state) == ([1, "release all", 2], "SUCCESS")


@local_stores
@pytest.mark.parametrize("retried", ["the chain", "the step"])
def test_a_retry_reaches_a_revoked_step_through_the_flow_for_a_new_charge(local, retried):
    revoked = ship.delay(1)
    revoked.revoke()
    nest = group if retried == "the chain" else chain
    job = chain(paid(1), nest(callback.s(), ship.si(1))).delay()
    local.drain()
    (job if retried == "the chain" else revoked).retry()
    local.drain()
    assert (effects(1), job.state) == (["charge", "refund", "charge", "ship"], "SUCCESS")
