"""What a call does in each state of its key, and what a person can do to a job."""

import pytest

from celery_idem import (
    Cancelled,
    FlowError,
    InProgress,
    JobNotFound,
    OutcomeUnknown,
    RetryPolicy,
    chain,
    current_job,
    get_job,
    group,
    idempotent_task,
)
from celery_idem.errors import StoreUnavailable
from celery_idem.machine import attempts
from celery_idem.machine.attempts import Outcome
from celery_idem.model.keys import nonce
from celery_idem.model.rows import Phase
from celery_idem.model.runs import Run
from celery_idem.model.specs import Failure

from ..support import ledger
from ..support.faults import DAY, intercepted
from ..support.tasks import broken, echo

pytestmark = pytest.mark.stores("memory", "redis", "postgres")
SLOW = RetryPolicy(attempts=2, wait=lambda error, attempt: 100)


def work(name):
    ledger.note("work", name)
    if ledger.flag("failing"):
        raise ValueError(name)
    return name


@idempotent_task(retry=SLOW, ttl=DAY)
def once(name):
    return work(name)


@idempotent_task(retry=SLOW, ttl=0)
def sync(name):
    return work(name)


@idempotent_task(on_crash="fail")
def fragile(name):
    return work(name)


@idempotent_task(retry=SLOW, key="name")
def keyed(name, text):
    return work(text)


@idempotent_task
def poll(name):
    ledger.note("poll", name)
    if ledger.flag("stop"):
        current_job().revoke()
    poll.apply_async([name], countdown=60)


def begin(local, job):
    """Be a worker that has begun the job. Returns the function that ends that run."""
    token = nonce()
    claimed = local.engine.transact(lambda tx: attempts.take(tx, tx.get(job.id, Run), token)).value

    def end(phase=Phase.SUCCEEDED):
        error = None if phase is Phase.SUCCEEDED else Failure.of(ValueError, "no")
        outcome = Outcome(phase, '"elsewhere"', error)
        return local.engine.transact(lambda tx: attempts.finish(tx, claimed, outcome)).value

    return end


def failed(local, job):
    ledger.set_flag("failing")
    local.drain()
    local.advance(101)
    local.drain()
    ledger.set_flag("failing", False)
    assert job.state == "FAILURE"
    return job


def runs_so_far():
    return len(ledger.read("work"))


def test_an_absent_key_is_queued_by_delay_and_run_here_by_a_call(local):
    job = once.delay("a")
    assert (job.state, job.duplicate, runs_so_far()) == ("PENDING", False, 0)
    assert once("b") == "b"
    assert ledger.values("work") == ["b"]


def test_a_waiting_job_is_returned_by_delay_and_run_here_by_a_call(local):
    job = once.apply_async(["a"], countdown=1000)
    again = once.apply_async(["a"], countdown=1000)
    assert (again, again.duplicate) == (job, True)
    assert once("a") == job.get() == "a"
    local.advance(1001)
    assert (local.drain(), runs_so_far()) == (0, 1)


def test_duplicates_leave_a_backoff_intact_and_a_call_runs_it_here(local):
    ledger.set_flag("failing")
    job = once.delay("a")
    local.drain()
    ledger.set_flag("failing", False)
    assert all(once.delay("a").duplicate for _ in range(10))
    local.advance(90)
    assert (local.drain(), job.state) == (0, "RETRY")
    assert once("a") == job.get() == "a"


def test_a_running_job_is_returned_by_delay_and_refuses_a_call(local):
    job = once.delay("a")
    end = begin(local, job)
    assert (once.delay("a").duplicate, job.state) == (True, "STARTED")
    with pytest.raises(InProgress):
        once("a")
    assert end()
    assert (local.drain(), job.get()) == (0, "elsewhere")


def test_a_success_answers_both_until_its_ttl_ends(local):
    once("a")
    local.advance(DAY - 60)
    assert (once.delay("a").duplicate, once("a"), local.drain(), runs_so_far()) == (True, "a", 0, 1)
    local.advance(61)
    assert (once.delay("a").duplicate, local.drain()) == (False, 1)
    first, second = ledger.read("work")
    assert first.key != second.key


def test_a_failed_job_is_revived_with_fresh_attempts_and_the_same_idempotency_key(local):
    job = failed(local, once.delay("a"))
    assert not once.delay("a").duplicate
    failed(local, job)
    assert once("a") == job.get() == "a"
    assert [entry.attempt for entry in ledger.read("work")] == [1, 2, 1, 2, 1]
    assert len({entry.key for entry in ledger.read("work")}) == 1


def test_the_other_arguments_are_those_of_the_call_that_queued_or_revived_the_job(local):
    job = keyed.delay("k", "first")
    keyed.delay("k", "second")
    failed(local, job)
    keyed.delay("k", "third")
    local.drain()
    assert ledger.values("work") == ["first", "first", "third"]


def test_a_cancelled_job_is_remembered_for_its_ttl(local):
    job = once.delay("a")
    assert job.revoke()
    for call in (once, once.delay):
        with pytest.raises(Cancelled, match="free=True"):
            call("a")
    assert (local.drain(), job.state) == (0, "REVOKED")
    local.advance(DAY + 1)
    assert once("a") == "a"


def test_an_unknown_outcome_waits_for_a_person_for_ever(local):
    job = fragile.delay("a")
    local.crash(fragile)
    local.drain()
    local.advance(2000 * DAY)
    local.drain()
    assert (fragile.delay("a").duplicate, local.drain(), job.state) == (True, 0, "FAILURE")
    with pytest.raises(OutcomeUnknown):
        fragile("a")
    assert job.retry()
    assert (local.drain(), job.get(), runs_so_far()) == (1, "a", 2)


def test_a_failed_call_goes_back_to_the_queue_only_if_someone_wanted_it_there(local):
    queued, awaited = once.delay("queued"), chain(once.si("awaited")).delay()
    ledger.set_flag("failing")
    for name in ("queued", "awaited", "called"):
        with pytest.raises(ValueError, match=name):
            once(name)
    ledger.set_flag("failing", False)
    local.advance(101)
    assert (local.drain(), queued.get(), awaited.get()) == (2, "queued", "awaited")


def test_an_expired_call_leaves_its_key_free(local):
    job = once.apply_async(["a"], expires=10)
    local.advance(11)
    local.drain()
    assert (job.state, runs_so_far()) == ("REVOKED", 0)
    assert once("a") == "a"


def test_the_success_of_an_expired_job_that_was_retried_is_remembered(local):
    job = once.apply_async(["a"], expires=10)
    local.advance(11)
    local.drain()
    job.retry()
    local.drain()
    assert (once.delay("a").duplicate, local.drain(), runs_so_far()) == (True, 0, 1)


def test_with_ttl_0_calls_merge_while_it_waits_and_cause_one_more_run_while_it_runs(local):
    job = sync.delay("a")
    assert sync.delay("a").duplicate
    end = begin(local, job)
    assert [sync.delay("a").duplicate for _ in range(3)] == [False, True, True]
    assert local.drain() == 0
    end()
    assert local.drain() == 1
    assert (sync.delay("a").duplicate, local.drain()) == (False, 1)


def test_an_outcome_that_is_sent_twice_does_not_end_the_next_run_of_the_same_worker(local):
    job, token = sync.delay("a"), nonce()
    claimed = local.engine.transact(lambda tx: attempts.take(tx, tx.get(job.id, Run), token)).value
    sync.delay("a")
    outcome = Outcome(Phase.FAILED, error=Failure.of(ValueError, "no"))

    def finish_and_take_next(tx):
        return attempts.finish(tx, claimed, outcome) and attempts.take(tx, tx.get(job.id, Run), token)

    assert local.engine.transact(finish_and_take_next, [claimed]).value
    assert not local.engine.transact(lambda tx: attempts.finish(tx, claimed, outcome), [claimed]).value
    assert job.state == "STARTED"


def test_a_send_whose_reply_is_lost_has_queued_one_job(local):
    def lost(real, change):
        real(change)
        raise StoreUnavailable("The reply was lost")

    with intercepted(local.engine.store, "commit", lost), pytest.raises(StoreUnavailable):
        once.delay("a")
    assert (once.delay("a").duplicate, local.drain()) == (True, 1)


@pytest.mark.parametrize("while_running", [False, True])
def test_a_poller_runs_once_more_each_time_until_it_is_revoked(local, while_running):
    poll.delay("p")
    for _ in range(3):
        assert local.drain() == 1
        local.advance(61)
    ledger.set_flag("stop") if while_running else poll.apply_async(["p"], countdown=60).revoke()
    assert local.drain() == while_running
    local.advance(61)
    assert local.drain() == 0
    assert len({entry.key for entry in ledger.read("poll")}) == 3 + while_running


def test_retry_runs_a_failed_cancelled_or_waiting_job_now_and_never_a_success(local):
    jobs = [failed(local, once.delay("failed")), once.delay("cancelled"), once.apply_async(["later"], countdown=999)]
    jobs[1].revoke()
    assert all(job.retry() for job in jobs)
    assert local.drain() == 3
    assert not any(job.retry() or job.revoke() or job.resolve(1) for job in jobs)
    assert [job.get() for job in jobs] == ["failed", "cancelled", "later"]


def test_no_action_frees_a_key_while_its_body_runs(local):
    job = once.delay("a")
    end = begin(local, job)
    for action in (job.forget, job.resolve):
        with pytest.raises(InProgress):
            action()
    assert not job.retry()
    assert job.revoke()
    with pytest.raises(Cancelled):
        once.delay("a")
    assert (local.drain(), job.state) == (0, "STARTED")
    end()
    assert job.get() == "elsewhere"


def test_a_job_that_is_revoked_while_it_runs_is_not_tried_again(local):
    job = once.delay("a")
    end = begin(local, job)
    job.revoke()
    end(Phase.BACKOFF)
    assert (local.drain(), job.state) == (0, "REVOKED")


def test_resolve_declares_a_job_done_and_its_chain_goes_on(local):
    flow = chain(broken.si("b"), echo.s()).delay()
    local.drain()
    assert get_job(next(flow.members()).id).resolve("by hand")
    local.drain()
    assert (flow.get(), broken("b"), len(ledger.read("broken"))) == ("by hand", "by hand", 1)


def test_forget_frees_the_key_and_a_flow_that_awaits_it_sees_it_cancelled(local):
    once("done")
    once.delay("done").forget()
    flow = chain(once.si("awaited"), echo.si(1)).delay()
    job = once.delay("awaited")
    job.forget()
    with pytest.raises(JobNotFound):
        get_job(job.id)
    assert (local.drain(), flow.state, type(flow.result)) == (0, "FAILURE", Cancelled)
    once("done")
    assert ledger.values("work") == ["done", "done"]


def test_the_next_run_expires_only_with_the_last_of_its_calls(local):
    end = begin(local, sync.delay("a"))
    sync.apply_async(["a"], expires=5)
    sync.delay("a")
    end()
    local.advance(10)
    local.drain()
    assert ledger.values("work") == ["a"]


@pytest.mark.stores("memory")
@pytest.mark.parametrize("nest", [lambda step: step, group, chain])
def test_a_flow_is_not_resolved_over_a_step_whose_outcome_is_unknown(local, nest):
    local.crash(fragile)
    job = chain(nest(fragile.si("a")), once.si("after")).delay()
    local.drain()
    with pytest.raises(FlowError, match="outcome is unknown"):
        job.resolve()
    get_job(fragile.si("a")).resolve()
    local.drain()
    assert job.successful()
