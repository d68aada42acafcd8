"""Where and when a call runs, and the options that are refused."""

from datetime import date, datetime, timedelta, timezone

import pytest

from celery_idem import IdemError, IdempotentTask, RetryPolicy

from ..support import ledger
from ..support.tasks import echo
from .scripted import in_memory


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
def test_a_router_sees_the_options_of_the_call(local):
    def by_tenant(name, args, kwargs, options, **_):
        return {"queue": options.get("headers", {}).get("tenant", "celery")}

    local.configure(task_routes=[by_tenant])
    echo.apply_async([1], headers={"tenant": "low"})
    local.drain()
    assert [run.queue for run in ledger.read("echo")] == ["low"]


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
@pytest.mark.parametrize("option", ["time_limit", "soft_time_limit", "countdown"])
def test_a_duration_in_a_call_may_be_a_timedelta_and_text_is_refused_by_name(local, option):
    with pytest.raises(IdemError, match=option):
        echo.apply_async([1], **{option: "5"})
    job = echo.apply_async([1], **{option: timedelta(seconds=-5 if option == "countdown" else 5)})
    local.drain()
    assert (job.get(), job.duplicate) == (1, False)


@in_memory
@pytest.mark.parametrize("eta", [date(2030, 1, 1), 5, "soon"])
def test_an_eta_that_is_no_moment_is_refused_by_name(local, eta):
    with pytest.raises(IdemError, match="eta must be a datetime"):
        echo.apply_async([1], eta=eta)


@in_memory
def test_applying_a_paused_task_leaves_its_job_waiting(local):
    echo.pause()
    assert echo.apply([1]).state == "PENDING"
    echo.resume()
    assert echo.apply([1]).get() == 1
