"""What a caller gets from a job: results that cannot be stored, result sets and replacements."""

from datetime import timedelta

import celery
import pytest
from celery.exceptions import SoftTimeLimitExceeded
from celery.result import ResultSet

from celery_idem import IdempotentTask, ResultUnavailable, RetryPolicy, idempotent_task

from ..support import ledger
from ..support.tasks import broken, echo
from .scripted import in_memory, pay, run_out


@idempotent_task
def unserialisable(name):
    ledger.note("unserialisable")
    return object()


def test_a_result_that_cannot_be_stored_still_counts_as_a_success(local):
    job = unserialisable.delay("x")
    assert (run_out(local, job), unserialisable.delay("x").duplicate) == ("SUCCESS", True)
    with pytest.raises(ResultUnavailable, match="object is not JSON serializable"):
        job.get()
    assert len(ledger.read("unserialisable")) == 1


class Struck:
    """A soft time limit strikes while this is first serialised."""

    struck = False

    def __json__(self):
        if not self.struck:
            self.struck = True
            raise SoftTimeLimitExceeded
        return "whole"


@in_memory
def test_a_soft_time_limit_is_not_taken_for_a_value_that_cannot_be_stored(local, site):
    @site.app.task(base=IdempotentTask, shared=False)
    def late():
        return Struck()

    job = late.delay()
    assert (local.drain(), job.get()) == (1, "whole")
    with pytest.raises(SoftTimeLimitExceeded):
        echo.delay(Struck())


@in_memory
def test_a_timeout_may_be_a_timedelta(local):
    with pytest.raises(celery.exceptions.TimeoutError, match="still PENDING"):
        echo.delay(1).get(timedelta(0))


@in_memory
def test_jobs_can_be_joined_in_a_result_set(local):
    results, seen = ResultSet([echo.delay(1), pay.delay(["bug"])]), []
    results.results[0].then(seen.append)
    assert (results.ready(), results.maybe_throw()) == (False, None)
    local.drain()
    assert (results.completed_count(), results.join(propagate=False)[0], seen) == (1, 1, results.results[:1])
    with pytest.raises(KeyError):
        results.maybe_throw()


@in_memory
@pytest.mark.parametrize("mended", [True, False])
def test_a_job_waits_for_the_replacement_of_a_task_that_it_calls_and_hears_of_its_failure(local, site, mended):
    @site.app.task(base=IdempotentTask, shared=False, bind=True)
    def inner(self, value):
        self.replace(broken.s(value))

    @site.app.task(base=IdempotentTask, shared=False, retry=RetryPolicy(attempts=2))
    def outer():
        return ["around", inner("x")]

    ledger.set_flag("mended", mended)
    job = outer.delay()
    run_out(local, job)
    assert (job.state, repr(job.result)) == (
        ("SUCCESS", "['around', 'x']") if mended else ("FAILURE", "ValueError('x')")
    )


@in_memory
def test_a_replacement_whose_result_is_not_kept_is_not_waited_for_without_end(local, site):
    @site.app.task(base=IdempotentTask, shared=False, bind=True, ttl=0)
    def inner(self):
        ledger.note("inner")
        self.replace(echo.s(1))

    @site.app.task(base=IdempotentTask, shared=False, retry=RetryPolicy(attempts=2))
    def outer():
        inner()

    job = outer.delay()
    assert (run_out(local, job), type(job.result), len(ledger.read("inner"))) == ("FAILURE", RuntimeError, 2)
