"""Celery's `self.retry()` in a job."""

from datetime import datetime, timedelta, timezone
from fractions import Fraction

from celery import Task
from celery.exceptions import Ignore, MaxRetriesExceededError

from celery_idem import IdempotentTask, RetryPolicy, chain

from ..support import ledger
from ..support.tasks import echo
from .scripted import Declined, in_memory, manual, run_out


@in_memory
def test_self_retry_keeps_celerys_count_and_takes_new_arguments(local):
    job = manual.delay(9)
    assert run_out(local, job) == "FAILURE"
    assert isinstance(job.result, MaxRetriesExceededError)
    assert ledger.values("manual") == [["first", 0], ["again", 1], ["again", 2]]


@in_memory
def test_the_retry_of_a_task_that_a_job_calls_is_an_error_for_the_jobs_policy(local, site):
    @site.app.task(base=IdempotentTask, shared=False, retry=RetryPolicy(attempts=2))
    def caller():
        assert ledger.note("caller") < 5
        manual(1)

    job = caller.delay()
    assert (local.drain(), run_out(local, job), len(ledger.read("caller"))) == (1, "FAILURE", 2)


@in_memory
def test_self_retry_counts_in_before_start_and_stands_however_the_body_ends(local, site):
    class NotYet(Task):
        def before_start(self, id, args, kwargs):
            ledger.write("before_start", args)
            self.retry([2])

    @site.app.task(base=IdempotentTask, shared=False, bind=True)
    def quiet(self):
        if not self.request.retries:
            self.retry(eta=(datetime.now(timezone.utc) + timedelta(hours=1)).isoformat(), throw=False)
            raise Ignore

    job = quiet.delay()
    local.drain()
    local.advance(3000)
    assert (local.drain(), run_out(local, job)) == (0, "SUCCESS")
    never = site.app.task(name="never", base=type("Base", (NotYet, IdempotentTask), {}), shared=False)(echo.run)
    assert (run_out(local, never.delay(1)), ledger.values("before_start")) == ("FAILURE", [[1], [2], [2], [2]])


@in_memory
def test_self_retry_changes_an_argument_however_it_was_spelled(local, site):
    @site.app.task(base=IdempotentTask, shared=False, bind=True)
    def paged(self, how, page=1):
        if page == 1:
            self.retry(**{"args": {"args": [how, 2]}, "kwargs": {"kwargs": {"page": 2}}}[how])
        return page

    for job in paged.delay("kwargs", 1), paged.delay(how="args"):
        assert (run_out(local, job), job.result) == ("SUCCESS", 2)


@in_memory
def test_the_serializer_of_a_call_holds_when_its_arguments_are_stored_again(local):
    local.configure(accept_content=["json", "pickle"])
    step = chain(echo.si(0), manual.s({"a set"}).set(serializer="pickle")).delay()
    retried = manual.apply_async([Fraction(1)], serializer="pickle", idempotency_key="x")
    run_out(local, step)
    assert (ledger.values("manual").count(["{'a set'}", 0]), retried.result) == (1, "again")


@in_memory
def test_no_effect_holds_for_the_error_with_which_self_retry_gives_up(local, site):
    @site.app.task(base=IdempotentTask, shared=False, bind=True, retry=RetryPolicy(on=Declined, no_effect=True))
    def charge(self, order):
        ledger.note("charge")
        self.retry(exc=Declined("visa", 51), max_retries=0)

    for _ in range(2):
        charge.delay(1)
        local.drain()
    first, second = ledger.read("charge")
    assert first.key != second.key
