"""What `Limit(ordered=True)` promises, on every store."""

import pytest

from celery_idem import (
    Batch,
    ConfigError,
    Deadlock,
    Limit,
    RetryPolicy,
    chain,
    get_job,
    idempotent_task,
    step,
    workflow,
)
from celery_idem.errors import StoreBusy
from celery_idem.model.limiters import LIMITERS
from celery_idem.ops.details import why
from celery_idem.ops.overview import Overview

from ..support.crowd import counted, lanes, together, work
from ..support.faults import DAY, assert_empties, intercepted
from ..support.tasks import broken

LINE = Limit(ordered=True, per="customer", name="ledger")
applied, failures, during = [], {}, {}


@pytest.fixture(autouse=True)
def afresh():
    for each in (applied, failures, during):
        each.clear()


def body(customer, event):
    during.pop(event, lambda: None)()
    if failures.get(event):
        failures[event] -= 1
        raise ConnectionError(event)
    applied.append(event)


apply = idempotent_task(name="ordered.apply", limit=LINE, retry=RetryPolicy(attempts=2, wait=60))(body)
once = idempotent_task(name="ordered.once", limit=LINE, retry=RetryPolicy(attempts=1))(body)


@idempotent_task(limit=LINE, ttl=0, key="customer", retry=RetryPolicy(attempts=1))
def refresh(customer):
    body(customer, "refresh")


@idempotent_task
def lookup():
    return "a"


@workflow
def collect(customer):
    try:
        once(customer, "charge")
    except ConnectionError:
        once(customer, "remind")


def test_a_retried_event_keeps_its_place_and_holds_up_no_other_customer(local):
    failures[2] = 1
    apply.delay_many([*(("a", n) for n in range(1, 6)), ("b", "other")])
    local.drain()
    assert applied == [1, "other"]
    local.advance(200)
    local.drain()
    assert applied == [1, "other", 2, 3, 4, 5]
    assert LIMITERS not in local.engine.store.indexes()


def test_an_event_keeps_its_place_through_a_crash_and_a_lost_lease(local):
    local.crash(apply)
    during[2] = lambda: (local.advance(31), local.drain())
    apply.delay_many(("a", n) for n in (1, 2))
    local.drain()
    assert applied == [1, 1, 2, 2]


def test_the_order_is_that_of_acceptance_across_tasks_and_countdowns(local):
    apply.delay("a", 1)
    once.apply_async(("a", 2), countdown=60)
    apply.delay("a", 3)
    apply.delay("a", 1)
    local.drain()
    assert applied == [1]
    local.advance(60)
    local.drain()
    assert applied == [1, 2, 3]


@pytest.mark.parametrize("act", ["retry", "resolve", "revoke", "forget", "send again"])
def test_a_failed_event_holds_its_line_visibly_and_unpruned_until_a_person_acts(site, local, act):
    failures[1] = 1
    failed, behind = once.delay("a", 1), once.delay("a", 2)
    once.delay("b", "other")
    local.drain()
    local.advance(400 * DAY)
    local.drain()
    assert (applied, failed.state, behind.state) == (["other"], "FAILURE", "PENDING")
    assert "holds its ordered line" in why(local.engine, failed.snapshot)
    assert f"behind ordered.once[{failed.id}], which has failed" in why(local.engine, behind.snapshot)
    assert Overview(local.engine).problems() == [
        f"ordered.once[{failed.id}] has failed, and holds up 1 more in its ordered line."
    ]

    once.delay("a", 1) if act == "send again" else getattr(failed, act)()
    local.drain()
    assert applied == ["other", *[1] * (act in ("retry", "send again")), 2]
    assert Overview(local.engine).problems() == []
    assert_empties(site, local)


def test_a_revoked_event_leaves_the_line_and_joins_its_end_if_it_is_retried(local):
    jobs = [apply.delay("a", n) for n in (1, 2, 3)]
    jobs[1].revoke()
    jobs[1].retry()
    local.drain()
    assert applied == [1, 3, 2]


def test_a_failed_run_that_its_next_run_supersedes_leaves_the_line(local):
    failures["refresh"] = 1
    during["refresh"] = lambda: (refresh.delay("a"), once.delay("a", "after"))
    refresh.delay("a")
    local.drain()
    assert applied == ["refresh", "after"]


def test_a_chains_undo_and_repeated_steps_pass_its_own_failed_step_one_at_a_time(local):
    failures["ship"] = 1
    during["ship"] = lambda: once.delay("a", "stranger")
    flow = chain(step(once.si("a", "charge"), undo=once.si("a", "refund")), once.si("a", "ship")).delay()
    local.drain()
    assert (applied, flow.state) == (["charge", "refund"], "FAILURE")
    flow.retry()
    local.drain()
    assert (applied[2:], flow.state) == (["charge", "ship", "stranger"], "SUCCESS")


def test_an_undo_that_was_revoked_passes_its_chains_failed_step_when_it_is_retried(local):
    failures["ship"], during["ship"] = 1, apply.pause
    chain(step(once.si("a", "charge"), undo=apply.si("a", "refund")), once.si("a", "ship")).delay()
    local.drain()
    undo = get_job(apply.si("a", "refund"))
    assert undo.revoke() and undo.retry()
    apply.resume()
    local.drain()
    assert applied == ["charge", "refund"]


def test_the_line_waits_for_a_handler_that_is_passing_when_the_failed_step_is_resolved(local):
    failures["ship"] = 1
    flow = chain(step(once.si("a", "charge"), undo=once.si("a", "refund")), once.si("a", "ship")).delay()
    during["ship"] = lambda: once.delay("a", "stranger")
    during["refund"] = lambda: (next(flow.members("FAILURE")).resolve(), local.drain())
    local.drain()
    assert applied[:3] == ["charge", "refund", "stranger"]


def test_a_batchs_handler_passes_its_failed_member_but_its_later_members_do_not(local):
    failures[1] = 1
    with Batch(on_failure=chain(once.si("a", "alert"), once.si("a", "report"))) as batch:
        batch.add(once.si("a", 1))
        local.drain()
        batch.add(once.si("a", 2))
    local.drain()
    assert applied == ["alert", "report"]


@pytest.mark.parametrize("wanted_by_another", [False, True])
def test_a_workflows_handler_passes_its_failed_step(local, wanted_by_another):
    failures["charge"] = 1
    during["charge"] = lambda: once.delay("a", "stranger")
    once.pause()
    flow = collect.delay("a")
    local.drain()
    if wanted_by_another:
        once.delay("a", "charge")
    once.resume()
    local.drain()
    assert (flow.state, applied) == ("SUCCESS", ["remind"] if wanted_by_another else ["remind", "stranger"])


def test_a_step_that_is_given_its_customer_by_the_step_before_joins_that_customers_line(local):
    failures[1] = 1
    failed = once.delay("a", 1)
    chain(lookup.si(), once.s(2)).delay()
    once.delay("a", 3)
    local.drain()
    failed.retry()
    local.drain()
    assert applied == [1, 3, 2]


@pytest.mark.stores("memory", "redis", "postgres")
def test_a_customer_with_a_long_line_is_one_job_ahead_of_others_and_costs_them_nothing(local):
    apply.delay_many(("busy", n) for n in range(3000))
    during[1] = apply.pause
    with counted(local.engine.store) as trips:
        apply.delay("quiet", "quiet")
        work(local, *lanes(local))
    assert (applied, len(trips) <= 9) == ([0, "quiet", 1], True)


@pytest.mark.stores("postgres")
def test_a_sender_that_meets_a_lock_is_not_overtaken_by_its_own_next_call(local):
    locks = [StoreBusy("The limiter is locked")]

    def locked_once(real, change):
        if locks:
            raise locks.pop()
        return real(change)

    with intercepted(local.engine.store, "commit", locked_once):
        first = apply.delay("a", 1)
    assert local.engine.read(first.id)


@pytest.mark.stores("postgres", "mariadb", "sqlite")
def test_atomic_jobs_hand_their_lines_on_in_their_own_transactions(local):
    @idempotent_task(limit=Limit(ordered=True, per="customer"), atomic=True, app=local.engine.app, shared=False)
    def booked(customer, event):
        applied.append(event)

    booked.delay_many((n % 3, n) for n in range(18))
    [lane] = lanes(local)
    together(4, lambda _: work(local, lane))
    local.drain()
    assert [[n for n in applied if n % 3 == line] for line in range(3)] == [list(range(at, 18, 3)) for at in range(3)]


@pytest.mark.stores("memory")
def test_a_direct_call_raises_and_a_wrong_ordered_limit_is_refused(local):
    with pytest.raises(RuntimeError, match=r"ordered.apply has an ordered limit.*\.delay\(\)"):
        apply("a", 1)
    with pytest.raises(ConfigError, match="one job at a time"):
        Limit(ordered=True, concurrency=2)
    with pytest.raises(ConfigError, match="cannot have an ordered limit"):
        local.configure({"tasks": {"x": {"limit": [Limit(ordered=True), Limit(rate="1/s")]}}})
    assert applied == []


@pytest.mark.parametrize("retried", ["undo", "chain", "chain, with the undo forgotten"])
def test_an_undo_that_was_stopped_goes_in_front_of_the_run_that_waits_for_it(local, retried):
    apply.pause()
    job = chain(step(once.si("a", "charge"), undo=apply.si("a", "refund")), broken.si("ship")).delay()
    local.drain()
    again, undo = once.delay("a", "charge"), get_job(apply.si("a", "refund"))
    later = once.delay("a", "later")
    undo.forget() if "forgotten" in retried else undo.revoke()
    apply.resume()
    (undo if retried == "undo" else job).retry()
    again.retry()
    local.drain()
    assert (applied[:4], later.state) == (["charge", "refund", "charge", "later"], "SUCCESS")


def test_a_job_that_is_rescheduled_keeps_its_place(local):
    first, second = apply.delay("a", 1), apply.apply_async(("a", 2), countdown=500)
    assert first.reschedule(countdown=100) and second.reschedule(countdown=0)
    assert local.drain() == 0
    local.advance(101)
    assert (local.drain(), applied) == (2, [1, 2])


@idempotent_task(bind=True)
def hands_to_the_line(self, customer):
    raise self.replace(once.si(customer, "replacement"))


@pytest.mark.stores("memory")
def test_a_job_that_calls_what_waits_behind_it_in_its_line_fails_with_deadlock(local):
    job, _ = once.delay("a", "caller"), hands_to_the_line.delay("a")
    once.pause()
    local.drain()
    once.resume()
    during["caller"] = lambda: hands_to_the_line("a")
    local.drain()
    assert (job.state, type(job.result)) == ("FAILURE", Deadlock)


@pytest.mark.stores("memory")
def test_a_chains_second_try_passes_its_failed_step_also_with_a_job_that_someone_else_has_sent(local):
    failures["ship"] = 1
    job = chain(step(once.si("a", "charge"), undo=once.si("a", "refund")), once.si("a", "ship")).delay()
    local.drain()
    once.delay("a", "charge")
    job.retry()
    local.drain()
    assert applied == ["charge", "refund", "charge", "ship"]
