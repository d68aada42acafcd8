"""A task's options: retries, crashes, routing and timing."""

import asyncio
import os
import signal
import time
from datetime import date, datetime, timedelta, timezone
from fractions import Fraction

import celery
import pytest
from celery import Task
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, SoftTimeLimitExceeded
from celery.result import ResultSet

from celery_idem import (
    ConfigError,
    IdemError,
    IdempotentTask,
    OutcomeUnknown,
    ResultUnavailable,
    RetryPolicy,
    Snooze,
    chain,
    current_job,
    idempotent_task,
)

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import QUICK, broken, echo

in_memory = pytest.mark.stores("memory")


class Declined(Exception):
    def __init__(self, card, code):
        super().__init__(f"{card} was declined with {code}")


ERRORS = {
    "declined": lambda: Declined("visa", 51),
    "timeout": TimeoutError,
    "bug": KeyError,
    "snooze": lambda: Snooze(timedelta(minutes=1)),
    "ignore": Ignore,
    "reject": Reject,
    "requeue": lambda: Reject(requeue=True),
}


def act(script):
    """Each run raises the next error of the script, and the run after the last succeeds."""
    ledger.note("run")
    if (run := len(ledger.read("run"))) <= len(script):
        raise ERRORS[script[run - 1]]()
    return "done"


policies = [RetryPolicy(on=Declined, attempts=1, no_effect=True), RetryPolicy(on=TimeoutError, attempts=3, wait=10)]
pay = idempotent_task(name="pay", retry=policies)(act)
default = idempotent_task(name="default")(act)
fragile = idempotent_task(name="fragile", on_crash="fail")(act)
auto = idempotent_task(name="auto", autoretry_for=(Exception,), dont_autoretry_for={KeyError}, max_retries=2)(act)


@idempotent_task(bind=True, max_retries=2)
def manual(self, failures, label="first"):
    ledger.note("manual", [label, self.request.retries])
    if self.request.retries < failures:
        raise self.retry(countdown=1, kwargs={"label": "again"})
    return label


@idempotent_task
def unserialisable(name):
    ledger.note("unserialisable")
    return object()


@idempotent_task(retry=QUICK)
async def awaited(name):
    await asyncio.sleep(0)
    if ledger.note("awaited") == 1:
        raise ConnectionError
    return current_job().attempt


@idempotent_task(retry=QUICK)
def unlucky(name):
    attempt = ledger.note("unlucky")
    if attempt == 1:
        raise ConnectionError
    if attempt == 2:
        os.kill(os.getpid(), signal.SIGKILL)


@idempotent_task
def poison(name):
    ledger.note("poison")
    os.kill(os.getpid(), signal.SIGKILL)


def run_out(local, job):
    for _ in range(40):
        local.drain()
        local.advance(4000)
    return job.state


def test_the_first_matching_policy_decides_and_the_wait_doubles(local):
    job = pay.delay(["timeout"] * 3)
    assert (local.drain(), job.state, type(job.result)) == (1, "RETRY", TimeoutError)
    for early, rest in ((9, 4), (19, 7)):
        local.advance(early)
        assert local.drain() == 0
        local.advance(rest)
        assert local.drain() == 1
    assert job.failed()
    assert "TimeoutError" in job.traceback
    assert [run.attempt for run in ledger.read("run")] == [1, 2, 3]
    assert len({run.key for run in ledger.read("run")}) == 1


@in_memory
def test_an_error_that_no_policy_names_fails_at_once(local):
    job = pay.delay(["bug"])
    local.drain()
    with pytest.raises(KeyError):
        job.get()


@in_memory
def test_only_no_effect_gives_the_next_run_a_new_idempotency_key(local):
    script = ["bug", "declined"]
    job = pay.delay(script)
    local.drain()
    pay.delay(script)
    local.drain()
    with pytest.raises(Declined, match="visa was declined with 51"):
        job.get()
    pay.delay(script)
    local.drain()
    first, second, third = (run.key for run in ledger.read("run"))
    assert first == second != third


@in_memory
def test_the_idempotency_key_changes_once_a_success_is_forgotten(local):
    echo(1)
    local.advance(timedelta(days=6))
    echo(1)
    local.advance(timedelta(days=1))
    echo(1)
    first, second = ledger.read("echo")
    assert first.key != second.key


def test_the_default_policy_ends_within_a_day():
    waits = [RetryPolicy().delay(KeyError(), attempt) for attempt in range(1, 26)]
    assert waits[-1] is None
    assert 12 * 3600 < sum(waits[:-1]) < 24 * 3600
    assert RetryPolicy(wait=lambda error, attempt: timedelta(seconds=attempt)).delay(KeyError(), 7) == 7


def test_duplicates_leave_a_backoff_intact(local):
    job = pay.delay(["timeout"])
    local.drain()
    assert all(pay.delay(["timeout"]).duplicate for _ in range(10))
    assert local.drain() == 0
    local.advance(13)
    assert (local.drain(), job.get()) == (1, "done")


@in_memory
def test_snooze_and_a_requeue_use_no_attempt(local):
    job = pay.delay(["snooze"] * 4 + ["requeue"])
    assert (local.drain(), job.state) == (1, "RETRY")
    assert run_out(local, job) == "SUCCESS"
    assert [run.attempt for run in ledger.read("run")] == [1] * 6


@in_memory
@pytest.mark.parametrize(
    ("task", "script", "state", "runs"),
    [
        ("default", ["bug"] * 30, "FAILURE", 25),
        ("default", ["ignore"], "REVOKED", 1),
        ("default", ["reject"], "FAILURE", 1),
        ("fragile", ["timeout"], "FAILURE", 1),
        ("auto", ["timeout"] * 5, "FAILURE", 3),
        ("auto", ["snooze"] * 5, "SUCCESS", 6),
        ("auto", ["bug"], "FAILURE", 1),
    ],
)
def test_how_errors_end(local, site, task, script, state, runs):
    assert (run_out(local, site.app.tasks[task].delay(script)), len(ledger.read("run"))) == (state, runs)


@in_memory
def test_self_retry_keeps_celerys_count_and_takes_new_arguments(local):
    job = manual.delay(9)
    assert run_out(local, job) == "FAILURE"
    assert isinstance(job.result, MaxRetriesExceededError)
    assert ledger.values("manual") == [["first", 0], ["again", 1], ["again", 2]]


def test_on_crash_fail_waits_for_a_person(local):
    local.crash(fragile)
    job = fragile.delay([])
    local.drain()
    local.advance(timedelta(days=400))
    assert fragile.delay([]).duplicate
    assert local.drain() == 0
    with pytest.raises(OutcomeUnknown):
        fragile([])
    job.resolve("checked")
    assert (fragile([]), len(ledger.read("run"))) == ("checked", 1)


def test_a_result_that_cannot_be_stored_still_counts_as_a_success(local):
    job = unserialisable.delay("x")
    assert (run_out(local, job), unserialisable.delay("x").duplicate) == ("SUCCESS", True)
    with pytest.raises(ResultUnavailable, match="object is not JSON serializable"):
        job.get()
    assert len(ledger.read("unserialisable")) == 1


@in_memory
def test_a_queue_is_chosen_by_the_call_then_the_settings_then_the_decorator_then_celery(local, site):
    tasks = {"a.*": {"queue": "glob", "retry": RetryPolicy(attempts=1)}, "a.exact": {"queue": "exact"}}
    local.configure({"tasks": tasks}, task_routes={"a.*": {"queue": "no"}, "b.*": {"queue": "routed"}})

    def queue_of(name, call=None, **options):
        def body(value):
            ledger.note("queue")
            raise KeyError

        base = type("Routed", (IdempotentTask,), options)
        site.app.task(body, base=base, name=name, shared=False).apply_async([1], queue=call)
        local.drain()
        return ledger.read("queue")[-1].queue

    assert queue_of("a.called", "call", queue="own") == "call"
    assert queue_of("a.exact", queue="own") == "exact"
    assert queue_of("a.other", queue="own") == "glob"
    assert queue_of("b.own", queue="own") == "own"
    assert queue_of("b.plain") == "routed"
    assert queue_of("c") == "celery"
    local.advance(3)
    assert local.drain() == 3  # The three under a.* had one attempt.


@in_memory
def test_countdown_eta_and_expires(local):
    soon = datetime.now(timezone.utc) + timedelta(seconds=100)
    jobs = [echo.apply_async([1], countdown=100), echo.apply_async([2], eta=soon)]
    lapsed = echo.apply_async([3], countdown=100, expires=50)
    local.advance(90)
    assert local.drain() == 0
    local.advance(11)
    local.drain()
    assert [job.state for job in (*jobs, lapsed)] == ["SUCCESS", "SUCCESS", "REVOKED"]
    assert not echo.delay(3).duplicate


@in_memory
def test_run_is_the_bare_function(local):
    with pytest.raises(IdemError, match="No job is running"):
        echo.run(1)


def test_retries_crashes_and_countdowns_on_real_workers(site):
    options = {**site.conf["broker_transport_options"], "visibility_timeout": 1}
    site.configure({"lease": 20}, imports=[__name__], broker_transport_options=options)
    for worker in [site.worker(wait=False), site.worker(wait=False)]:
        site.await_ready(worker)
    sent = time.time()
    later, killer = echo.apply_async(["later"], countdown=6), poison.delay("x")

    assert manual.delay(1).get(30) == "again"
    first, second = ledger.read("manual")
    assert second.time - first.time >= 1

    assert awaited.delay("x").get(30) == 2

    unlucky.apply_async(["x"], queue="critical").get(30)
    assert [run.queue for run in ledger.read("unlucky")] == ["critical"] * 3

    until(killer.failed)
    assert (type(killer.result), len(ledger.read("poison"))) == (OutcomeUnknown, 3)

    later.get(30)
    (run,) = ledger.read("echo")
    assert run.time - sent >= 6


@in_memory
def test_applying_a_paused_task_leaves_its_job_waiting(local):
    echo.pause()
    assert echo.apply([1]).state == "PENDING"
    echo.resume()
    assert echo.apply([1]).get() == 1


@pytest.mark.stores("memory")
@pytest.mark.parametrize("option", ["time_limit", "soft_time_limit", "countdown"])
def test_a_duration_in_a_call_may_be_a_timedelta_and_text_is_refused_by_name(local, option):
    with pytest.raises(IdemError, match=option):
        echo.apply_async([1], **{option: "5"})
    job = echo.apply_async([1], **{option: timedelta(seconds=-5 if option == "countdown" else 5)})
    local.drain()
    assert (job.get(), job.duplicate) == (1, False)


@pytest.mark.stores("memory")
def test_a_generator_is_refused_instead_of_succeeding_without_a_run(local, site):
    def rows():
        yield

    async def async_rows():
        yield

    for body in (rows, async_rows):
        with pytest.raises(IdemError, match="is a generator"):
            site.app.task(body, base=IdempotentTask, shared=False).delay()


@pytest.mark.stores("memory")
@pytest.mark.parametrize("eta", [date(2030, 1, 1), 5, "soon"])
def test_an_eta_that_is_no_moment_is_refused_by_name(local, eta):
    with pytest.raises(IdemError, match="eta must be a datetime"):
        echo.apply_async([1], eta=eta)


@pytest.mark.stores("memory")
def test_a_timeout_may_be_a_timedelta(local):
    with pytest.raises(celery.exceptions.TimeoutError, match="still PENDING"):
        echo.delay(1).get(timedelta(0))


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
def test_a_class_based_task_may_use_ordinary_names_for_its_own_methods(local, site):
    class Mail(IdempotentTask):
        name = "mail"

        def body(self, user):
            return f"Dear {user}"

        def _send(self, text):
            return text.upper()

        def run(self, user):
            return self._send(self.body(user))

    job = site.app.register_task(Mail()).delay("Ann")
    assert (local.drain(), job.get()) == (1, "DEAR ANN")
    added = {name for name in set(dir(IdempotentTask)) - set(dir(Task)) if callable(getattr(IdempotentTask, name))}
    public = {"adelay", "aapply_async", "delay_many", "delay_on_commit", "apply_async_on_commit", "pause", "resume"}
    assert {name for name in added if "idem" not in name.lower() and not name.startswith("__")} == public


@in_memory
def test_a_base_class_that_would_be_skipped_is_refused(local, site):
    class Tenant(Task):
        def __call__(self, *args, **kwargs):
            return ["tenant", super().__call__(*args, **kwargs)]

    body = {"name": "import", "run": lambda self, n: n}
    with pytest.raises(ConfigError, match="must list Tenant before IdempotentTask"):
        type("Import", (IdempotentTask, Tenant), body)
    assert site.app.register_task(type("Import", (Tenant, IdempotentTask), body))(1) == ["tenant", 1]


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
def test_a_router_sees_the_options_of_the_call(local):
    def by_tenant(name, args, kwargs, options, **_):
        return {"queue": options.get("headers", {}).get("tenant", "celery")}

    local.configure(task_routes=[by_tenant])
    echo.apply_async([1], headers={"tenant": "low"})
    local.drain()
    assert [run.queue for run in ledger.read("echo")] == ["low"]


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
