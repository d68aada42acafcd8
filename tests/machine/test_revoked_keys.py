"""A revoked key stays closed, and says so to whoever can still do something about it."""

import pytest
from celery.exceptions import Ignore
from django.db import transaction

from celery_idem import Batch, Cancelled, Event, FlowError, RetryPolicy, chain, get_job, group, idempotent_task, sleep

from ..support import ledger
from ..support.faults import assert_consistent
from ..support.tasks import echo
from ..support.workflows import start
from .test_states import begin, fragile

pytestmark = pytest.mark.stores("memory", "redis", "postgres")
announced = Event("revoked_keys.announced")


@announced.subscribe
@idempotent_task
def remind(name):
    ledger.note("remind", name)


@idempotent_task
def ignores(name):
    raise Ignore


@idempotent_task(retry=RetryPolicy(attempts=3, wait=60))
def books(name, failures):
    job = remind.apply_async([name], countdown=1000)
    if ledger.note("books", job.id) <= failures:
        raise ConnectionError


def test_a_revoked_call_raises_until_its_key_is_freed_and_then_keeps_its_outside_key(local):
    local.crash(remind)
    job = remind.delay("a")
    local._run_next(job.snapshot.lane)
    job.revoke()
    with pytest.raises(Cancelled, match="free=True"):
        remind.delay("a")
    assert (job.revoke(free=True), job.revoke(free=True)) == (True, False)
    again = remind.delay("a")
    local.drain()
    first, second = ledger.read("remind")
    assert (job.state, again.state, first.key) == ("REVOKED", "SUCCESS", second.key)


def test_sends_in_bulk_and_jobs_that_were_ignored_stay_quiet(local):
    remind.delay("a").revoke()
    assert remind.delay_many([("a",), ("b",)]) == 1
    assert [job.state for job in announced.publish("a")] == ["REVOKED"]
    with Batch() as batch:
        batch.add(remind.si("a"))
    ignores.delay("a")
    local.drain()
    assert (ignores.delay("a").duplicate, ledger.values("remind"), batch.job.status["cancelled"]) == (True, ["b"], 1)


def test_a_retried_sender_is_not_told_of_a_revocation_since_its_first_attempt(local):
    sender = books.delay("a", 1)
    local.drain()
    get_job(remind.si("a")).revoke()
    local.advance(2000)
    local.drain()
    assert (sender.state, ledger.values("remind")) == ("SUCCESS", [])


def test_a_sender_whose_call_was_refused_does_not_succeed_by_being_retried(local):
    remind.delay("a").revoke()
    sender = books.delay("a", 0)
    for _ in range(3):
        local.drain()
        local.advance(200)
    assert (sender.state, type(sender.result)) == ("FAILURE", Cancelled)


def test_a_call_after_freeing_a_running_job_waits_for_its_body(local):
    job = remind.delay("a")
    end = begin(local, job)
    job.revoke(free=True)
    again = remind.delay("a")
    assert (again != job, local.drain()) == (True, 0)
    end()
    assert (local.drain(), job.state, again.state) == (1, "SUCCESS", "SUCCESS")


def test_a_job_whose_outcome_is_unknown_is_not_freed(local):
    local.crash(fragile)
    job = fragile.delay("a")
    local.drain()
    assert job.revoke(free=True)
    with pytest.raises(Cancelled):
        fragile.delay("a")


@pytest.mark.parametrize("at_once", [False, True])
def test_freeing_a_flow_frees_the_members_that_it_revoked(local, at_once):
    flow = chain(echo.si("first"), group(remind.si("a"), chain(remind.si("b"))))
    remind.pause()
    job = flow.delay()
    local.drain()
    if not at_once:
        job.revoke()
        with pytest.raises(Cancelled):
            flow.delay()
    job.revoke(free=True)
    assert_consistent(local.engine.store)
    remind.resume()
    again = flow.delay()
    local.drain()
    assert (job.state, again.state, ledger.values("echo")) == ("REVOKED", "SUCCESS", ["first"])


def test_a_refusal_after_the_commit_is_a_failed_job(site, local):
    remind.delay("a").revoke()
    with transaction.atomic(site.alias):
        job = remind.delay("a")
    assert (job.state, type(job.result), local.drain()) == ("FAILURE", Cancelled, 0)


@pytest.mark.stores("memory")
@pytest.mark.parametrize("action", ["resolve", "revoke"])
def test_a_refusal_after_the_commit_is_seen_although_an_earlier_one_was_cleared_away(site, local, action):
    remind.delay("a").revoke()
    for _ in range(2):
        with transaction.atomic(site.alias):
            job = remind.delay("a")
        assert job.state == "FAILURE"
        getattr(job, action)()


@pytest.mark.stores("memory")
def test_freeing_the_key_of_a_job_that_was_ignored_does_not_change_how_it_ended(local):
    job = ignores.delay("a")
    local.drain()
    before = job.state, job.ended_at
    assert job.revoke(free=True) and not ignores.delay("a").duplicate
    assert (job.state, job.ended_at) == before


@pytest.mark.stores("memory")
@pytest.mark.parametrize("method", ["__call__", "delay"])
def test_a_workflow_is_told_of_a_revoked_key_and_its_retry_runs_that_job(local, method):
    remind.delay("a").revoke()
    job = start(lambda: bool(getattr(remind, method)("a")))
    local.drain()
    assert (job.state, type(job.result)) == ("FAILURE", Cancelled)
    job.retry()
    local.drain()
    assert (job.state, ledger.values("remind")) == ("SUCCESS", ["a"])


@pytest.mark.stores("memory")
def test_a_workflow_that_publishes_to_a_revoked_key_goes_on(local):
    remind.delay("a").revoke()
    job = start(lambda: len(announced.publish("a")))
    local.drain()
    assert job.get() == 1


@pytest.mark.stores("memory")
def test_a_workflow_that_handles_a_flows_error_leaves_its_revoked_step_closed(local):
    def carry_on():
        try:
            chain(remind.si("a")).delay().get()
        except Cancelled:
            echo("instead")

    remind.delay("a").revoke()
    start(carry_on)
    local.drain()
    with pytest.raises(Cancelled):
        remind.delay("a")


@pytest.mark.stores("memory")
@pytest.mark.parametrize(("name", "state", "ran"), [("own", "REVOKED", ["own"]), ("closed", "FAILURE", [])])
def test_a_handler_runs_the_job_that_was_called_off_and_fails_on_one_that_a_person_revoked(local, name, state, ran):
    def hold():
        remind.apply_async(["own"], countdown=1000)
        try:
            sleep(500)
        except Cancelled:
            remind(name)

    remind.delay("closed").revoke()
    job = start(hold)
    local.drain()
    job.revoke()
    local.drain()
    assert (job.state, ledger.values("remind")) == (state, ran)


def refunds_if_revoked():
    echo("charge")
    try:
        sleep(500)
    except Cancelled:
        echo("refund")
        raise
    echo("ship")


@pytest.mark.stores("memory")
def test_a_call_is_refused_while_the_handler_of_a_revoked_workflow_runs(local):
    job = start(refunds_if_revoked)
    local.drain()
    job.revoke()
    with pytest.raises(Cancelled):
        start(refunds_if_revoked)


@pytest.mark.stores("memory")
@pytest.mark.parametrize("at_once", [False, True])
def test_freeing_a_workflow_does_not_let_its_next_run_ship_what_its_handler_refunded(local, at_once):
    job = start(refunds_if_revoked)
    local.drain()
    job.revoke(free=True)
    again = start(refunds_if_revoked) if at_once else None
    local.run_for(1000)
    with pytest.raises(FlowError, match=r"acted on being revoked.*rewind.*forget\(\)"):
        again.get(0) if again else start(refunds_if_revoked)
    assert ledger.values("echo") == ["charge", "refund"]


@pytest.mark.stores("memory")
def test_a_freed_workflow_that_has_no_handler_runs_again(local):
    def reminder():
        return sleep(500) or echo("remind")

    job = start(reminder)
    local.drain()
    job.revoke(free=True)
    again = start(reminder)
    local.run_for(1000)
    assert (job.state, again.get()) == ("REVOKED", "remind")


@pytest.mark.stores("memory")
def test_a_freed_flow_that_is_retried_before_it_has_ended_takes_its_key_back(local):
    job = chain(remind.si("a")).delay()
    begin(local, next(job.members()))
    assert job.revoke(free=True) and job.retry()
    assert chain(remind.si("a")).delay() == job
