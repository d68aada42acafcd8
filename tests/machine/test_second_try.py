"""A chain that has undone its steps and is tried again neither trusts what was undone nor loses a revocation."""

import pytest

from celery_idem import (
    PER_CALL,
    Batch,
    Cancelled,
    KeyConflict,
    RetryPolicy,
    chain,
    find_jobs,
    get_job,
    group,
    idempotent_task,
    step,
)

from ..support.ledger import set_flag
from ..support.shop import audit, charge, effects, mail, paid, refund, ship
from ..support.tasks import broken, callback
from .test_states import begin

pytestmark = pytest.mark.stores("memory")
ONCE = RetryPolicy(attempts=1)


@idempotent_task(key=PER_CALL, retry=ONCE)
def wrapper(order):
    return charge(order)


@idempotent_task(bind=True, retry=ONCE)
def pay(self, *given, how):
    if how == "replace":
        raise self.replace(charge.si(1))
    if how == "batch":
        with Batch() as batch:
            batch.add(charge.si(1))
    else:
        {"call": charge, "send": charge.delay, "wrapper": wrapper}[how](1)


def second_try(local, *steps):
    set_flag("ship refuses")
    job = chain(*steps, ship.si(1)).delay()
    local.drain()
    set_flag("ship refuses", False)
    job.retry()
    local.drain()
    return job


@pytest.mark.parametrize("how", ["call", "send", "wrapper", "replace", "batch"])
def test_a_step_is_not_given_the_success_that_its_undone_run_had_asked_for(local, how):
    job = second_try(local, step(pay.si(how=how), undo=refund.si(1)))
    find_jobs(state="FAILURE").retry()
    local.drain()
    assert (effects(1), type(job.result)) == (["charge", "refund"], KeyConflict)
    get_job(charge.si(1)).forget()
    job.retry()
    local.drain()
    if how != "batch":  # A batch does not keep the call of a member that was refused.
        assert effects(1) == ["charge", "refund", "charge", "ship"]


def test_the_same_holds_where_the_step_has_a_new_key_on_its_second_try(local):
    job = second_try(local, step(audit.si(2), undo=mail.si(2)), step(pay.s(how="call"), undo=refund.si(1)))
    assert (effects(1), type(job.result)) == (["charge", "refund"], KeyConflict)


def test_a_step_is_given_a_success_that_someone_else_had_asked_for(local):
    charge(1)
    assert second_try(local, step(pay.si(how="call"), undo=callback.si("undo"))).successful()


@pytest.mark.parametrize("sent_again", ["during the charge", "after the refund"])
def test_a_charge_that_was_freed_while_it_ran_and_then_refunded_gets_a_new_outside_key(local, sent_again):
    flow = chain(paid(1), ship.si(1))
    job = flow.delay()
    first = next(job.members())
    end = begin(local, first)
    job.revoke(free=True)
    if sent_again == "during the charge":
        charge.delay(1)
    end()
    local.drain()
    flow.delay()
    local.drain()
    second = get_job(charge.si(1))
    assert (first.undo.state, second.state, second != first) == ("SUCCESS", "SUCCESS", True)
    assert second.snapshot.effect != first.id


@pytest.mark.parametrize("nest", [chain, group, lambda *steps: chain(steps[0], group(chain(steps[1])))])
@pytest.mark.parametrize("how", ["the step", "the chain"])
def test_a_retry_runs_a_revoked_step_anywhere_in_the_flow_for_the_new_charge(local, nest, how):
    ship.pause()
    job = chain(paid(1), nest(callback.s(), ship.si(1))).delay()
    local.drain()
    (get_job(ship.si(1)) if how == "the step" else job).revoke()
    ship.resume()
    local.drain()
    job.retry()
    local.drain()
    assert (effects(1), job.state) == (["charge", "refund", "charge", "ship"], "SUCCESS")


def test_sending_the_chain_again_does_not_run_the_step_that_a_person_revoked(local):
    ship.delay(1).revoke()
    for _ in range(3):
        job = chain(paid(1), chain(callback.s(), ship.si(1))).delay()
        local.drain()
    assert ("ship" in effects(1), type(job.result)) == (False, Cancelled)


def test_a_nested_chain_does_not_ship_after_the_chain_that_refunded_has_been_revoked(local):
    pack = broken.si("pack")
    job = chain(paid(1), group(pack, chain(pack, ship.si(1)))).delay()
    local.drain()
    set_flag("mended")
    pack.delay()
    job.revoke()
    local.drain()
    assert effects(1) == ["charge", "refund"]
