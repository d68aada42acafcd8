"""What becomes of a workflow whose steps fail, and of one that is retried or revoked."""

from contextlib import suppress

import pytest

import celery_idem
from celery_idem import Cancelled, FlowError, chain, find_jobs, get_job, idempotent_task, sleep

from ..support import ledger
from ..support.faults import DAY, assert_consistent, rival_at
from ..support.workflows import CardDeclined, charge, notify, paid, ran, refund, scripted, ship, start, step

pytestmark = pytest.mark.stores("memory")
risky = step("risky", on_crash="fail")


def mend(*names):
    for name in names:
        ledger.set_flag(f"break-{name}", False)


def order():
    charge(1)
    try:
        ship(1)
    except CardDeclined:
        refund(1)
        notify("sorry")
        raise
    return notify("shipped")


def job_of(what):
    return get_job(ledger.read(what)[-1].id)


@pytest.mark.parametrize("way", ["retry", "send", "step", "chain"])
def test_an_error_that_escapes_fails_the_workflow_and_it_resumes_at_that_step(local, way):
    ledger.set_flag("break-ship")
    job = start(lambda: [charge(1), ship(1), notify(1)])
    outer = chain(scripted.si("main")).delay()
    local.drain()
    assert (type(job.result), outer.state) == (CardDeclined, "FAILURE")
    mend("ship")
    ways = {"retry": job.retry, "send": lambda: scripted.delay("main"), "step": job_of("ship").retry}
    ways.get(way, outer.retry)()
    local.drain()
    assert (outer.get(), ran()) == ([1, 1, 1], ["charge", "ship", "ship", "notify"])
    assert len({entry.key for entry in ledger.read("ship")}) == 1


def test_after_a_handled_error_only_a_rewind_runs_the_step_again(local):
    ledger.set_flag("break-ship")
    job = start(order)
    local.drain()
    mend("ship")
    for again in (job.retry, lambda: scripted.delay("main"), job_of("ship").retry):
        with pytest.raises(FlowError, match="rewind=True"):
            again()
    outer = chain(scripted.si("main")).delay()
    assert (type(outer.result), list(find_jobs(task=ship, state="FAILURE"))) == (FlowError, [])
    local.drain()
    assert ran() == ["charge", "ship", "refund", "notify"]
    job.retry(rewind=True)
    local.drain()
    assert (job.get(), ran()[4:]) == ("shipped", ["ship", "notify"])
    assert_consistent(local.engine.store)


def test_a_rewind_that_fails_again_does_not_repeat_the_handler(local):
    ledger.set_flag("break-ship")
    job = start(order)
    local.drain()
    job.retry(rewind=True)
    local.drain()
    assert ran() == ["charge", "ship", "refund", "notify", "ship"]
    with pytest.raises(FlowError):
        job.retry()


def test_reviving_the_key_of_a_handled_step_changes_nothing_in_the_workflow(local):
    def main():
        try:
            return ship(1)
        except CardDeclined:
            sleep(DAY)
            return refund(1) and "refunded"

    ledger.set_flag("break-ship")
    job = start(main)
    local.drain()
    mend("ship")
    scripted.delay("main"), job.retry(), local.drain()
    assert ran() == ["ship"]
    outside = ship.delay(1)
    local.advance(2 * DAY)
    local.drain()
    assert (outside.get(), job.get()) == (1, "refunded")


def test_a_step_that_is_revived_while_the_handler_begins_is_either_handled_or_shipped(local):
    for point in range(60):

        def main(point=point):
            try:
                ship(point)
            except CardDeclined:
                refund(point)
                sleep(10)
                return "refunded"
            return "shipped"

        ledger.set_flag("break-ship")
        job = start(main, f"race {point}")
        with rival_at(local.engine.store, point, lambda point=point: (mend("ship"), ship.delay(point))) as raced:
            local.drain()
        local.advance(11)
        local.drain()
        assert job.get() == ("refunded" if point in ledger.values("refund") else "shipped")
        if not raced:
            break
    assert 5 < point < 59
    assert_consistent(local.engine.store)


def test_a_failed_refund_is_retried_without_going_back(local):
    ledger.set_flag("break-ship"), ledger.set_flag("break-refund")
    job = start(order)
    local.drain()
    mend("ship", "refund")
    job.retry()
    local.drain()
    assert (str(job.result), ran()) == ("ship", ["charge", "ship", "refund", "refund", "notify"])


def test_after_a_bug_in_its_own_code_it_can_go_on_without_going_back(local):
    def main():
        try:
            ship(1)
        except CardDeclined:
            refund(1)
        return 1 / ledger.flag("fixed")

    ledger.set_flag("break-ship")
    job = start(main)
    local.drain()
    ledger.set_flag("fixed")
    with pytest.raises(FlowError, match="rewind=False"):
        job.retry()
    job.retry(rewind=False)
    local.drain()
    assert (job.get(), ran()) == (1, ["ship", "refund"])


def test_a_chain_whose_error_was_handled_is_not_retried_through_its_step(local):
    def main():
        for _ in range(2):
            try:
                return chain(celery_idem.step(charge.si(1), undo=refund.si(1)), ship.si(1)).delay().get()
            except CardDeclined:
                sleep(DAY)
        return None

    ledger.set_flag("break-ship")
    job = start(main)
    local.drain()
    mend("ship")
    assert list(find_jobs(state="FAILURE")) == []
    with pytest.raises(FlowError, match="handled"):
        job_of("ship").retry()
    local.advance(2 * DAY)
    local.drain()
    assert (job.get(), ran()) == (1, ["charge", "ship", "refund", "charge", "ship"])


@pytest.mark.parametrize(("verdict", "result", "runs"), [("resolve", "by hand", 1), ("retry", 1, 2)])
def test_a_step_whose_outcome_is_unknown_waits_for_a_person(local, verdict, result, runs):
    def main():
        try:
            return risky(1)
        except Exception:
            return refund(1)

    local.crash(risky)
    job = start(main)
    local.drain()
    scripted.delay("main"), local.advance(100 * DAY), local.drain()
    assert (job.state, ran()) == ("STARTED", ["risky"])
    job_of("risky").resolve("by hand") if verdict == "resolve" else job_of("risky").retry()
    local.drain()
    assert (job.get(), ran()) == (result, ["risky"] * runs)


WAITS = {
    "sleep": lambda: sleep(DAY),
    "event": lambda: paid.wait(1, DAY),
    "step": lambda: ship.apply_async([2], countdown=DAY).get(),
    "timed": lambda: ship.apply_async([2], countdown=DAY).get(timeout=10 * DAY),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_revocation_is_raised_once_at_the_wait_and_its_handler_runs(local, wait):
    def main():
        charge(1)
        try:
            WAITS[wait]()
        except Cancelled:
            refund(1)
            sleep(10)
            return notify("cancelled")
        return notify("shipped")

    job = start(main)
    local.drain()
    assert job.revoke()
    local.drain()
    job.revoke(), paid.publish(1)
    assert job.state != "REVOKED"
    local.advance(3 * DAY)
    local.drain()
    assert (job.state, ran()) == ("REVOKED", ["charge", "refund", "notify"])
    for again in (job.retry, lambda: scripted.delay("main"), lambda: job.retry(rewind=False)):
        with pytest.raises(FlowError):
            again()
    job.retry(rewind=True)
    local.drain(), local.advance(3 * DAY), local.drain()
    assert (job.get(), ledger.values("notify")) == ("shipped", ["cancelled", "shipped"])


def test_a_step_that_is_running_when_the_revocation_comes_is_seen_to_succeed(local):
    @idempotent_task(name="tests.workflows.slow_charge")
    def slow_charge():
        job.revoke()
        return "receipt"

    def main():
        receipt = slow_charge()
        try:
            notify("shipped")
        except Cancelled:
            refund(receipt), notify("cancelled")
            raise

    job = start(main)
    local.drain()
    assert (job.state, [entry.value for entry in ledger.read()]) == ("REVOKED", ["receipt", "cancelled"])


def test_a_handler_whose_step_fails_is_visible_and_can_be_resumed(local):
    def main():
        try:
            sleep(DAY)
        finally:
            refund(1)

    ledger.set_flag("break-refund")
    job = start(main)
    local.drain(), job.revoke(), local.drain()
    assert job.state == "FAILURE"
    mend("refund")
    job.retry(), local.drain()
    assert (job.state, ran()) == ("REVOKED", ["refund", "refund"])


@pytest.mark.parametrize("when", ["before it began", "in a sleep", "after it failed"])
def test_a_revoked_workflow_without_a_handler_can_be_retried(local, when):
    ledger.set_flag("break-charge", when == "after it failed")
    job = start(lambda: [charge(1), sleep(10), ship(1)])
    if when != "before it began":
        local.drain()
    job.revoke(), local.drain()
    assert (job.state, list(find_jobs(state="FAILURE"))) == ("REVOKED", [])
    mend("charge")
    job.retry(), local.drain(), local.advance(11), local.drain()
    assert (job.get(), ran().count("ship")) == ([1, None, 1], 1)


def test_a_loop_that_swallows_its_revocation_charges_no_more(local):
    def main():
        for month in range(3):
            with suppress(Exception):
                charge(month)
                sleep(100)

    job = start(main)
    local.drain()
    job.revoke()
    local.run_for(1000)
    assert ran() == ["charge"]
    with pytest.raises(FlowError, match="inside an `except Cancelled` block"):
        job.get(0)
    job.revoke()
    local.drain()
    assert job.state == "REVOKED"


def test_the_handler_of_a_revocation_may_catch_errors_and_be_followed_by_finally(local):
    def main():
        try:
            sleep(100)
        except Cancelled:
            try:
                ship(1)
            except Exception:
                refund(1)
            raise
        finally:
            notify("ended")

    ledger.set_flag("break-ship")
    job = start(main)
    local.drain()
    job.revoke()
    local.drain()
    assert (job.state, ran()) == ("REVOKED", ["ship", "refund", "notify"])
