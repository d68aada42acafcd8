"""The overview shows the cause, and says that no worker listens only if that is so."""

import pytest
from prometheus_client import CollectorRegistry

from celery_idem import chain, group, idempotent_task, workflow
from celery_idem.ops import details
from celery_idem.ops.causes import causes
from celery_idem.ops.overview import Overview
from celery_idem.ops.timings import timings
from celery_idem.prometheus import JobCollector

from ..api.test_queries import limited
from ..support import ledger
from ..support.incident import ONCE
from ..support.orders import pay, reserve, ship
from ..support.tasks import blocked, broken, echo

in_memory = pytest.mark.stores("memory")


@workflow
def fulfil(order_id):
    reserve(order_id)


@idempotent_task(retry=ONCE)
def fail_with(kind):
    raise type(f"Error{kind}", (Exception,), {})


@in_memory
def test_a_failed_order_counts_once_and_its_step_comes_before_its_flows(local):
    for n in range(3):
        chain(group(reserve.si(n)), ship.si(n)).delay(), chain(fulfil.si(10 + n)).delay()
    local.drain()
    seen = Overview(local.engine)
    assert (seen.total.counts["FAILURE"].number, seen.flow_total.counts["FAILURE"].number) == (6, 12)
    assert [cause.flow for cause in causes(seen)] == [False, True, True, True]
    assert [seen.problems(max_failed=limit) for limit in (5, 6)] == [["Failed jobs: 6."], []]


@in_memory
def test_an_unknown_outcome_comes_first_and_no_cause_is_left_out(local):
    local.crash(pay)
    pay.delay(1)
    fail_with.delay_many([(kind,) for kind in range(20)])
    reserve.delay_many([(1,), (2,)])
    local.drain()
    found = causes(Overview(local.engine))
    assert ([cause.error for cause in found[:2]], len(found)) == (["OutcomeUnknown", "SoldOut"], 22)


@in_memory
def test_different_errors_of_one_class_have_a_message_each(local):
    broken.delay_many([(f"order {n} was declined",) for n in range(3)] + [("status 503",), ("status 401",)])
    local.drain()
    (cause,) = causes(Overview(local.engine))
    assert [(message.count, message.text.removeprefix("ValueError: ")) for message in cause.messages] == [
        (3, "order 2 was declined"),
        (1, "status 401"),
        (1, "status 503"),
    ]


@in_memory
def test_a_resumed_task_is_not_stalled_until_its_workers_have_had_a_lease(local):
    echo.pause()
    echo.delay(1)
    local.advance(1000)
    echo.resume()
    assert Overview(local.engine).stalled == []
    local.advance(31)
    assert Overview(local.engine).stalled == ["celery"]


@in_memory
def test_a_limited_job_says_that_it_has_no_worker(local):
    held = [limited.delay(n) for n in range(4)][-1]
    local.advance(100)
    assert details.details(local.engine, held.id)[1].why.endswith("No worker is taking jobs from the queue celery.")


@pytest.mark.stores("redis")
def test_a_worker_that_is_busy_with_another_queue_is_not_missing(site):
    site.worker(concurrency=2, queues="celery,low")
    long = [blocked.delay("one"), blocked.delay("two")]
    ledger.until(lambda: {job.state for job in long} == {"STARTED"}, 60)
    echo.apply_async([1], queue="low"), echo.apply_async([2], queue="critical")
    ledger.until(lambda: Overview(site.engine).total.oldest > 4 and Overview(site.engine).stalled == ["critical"], 30)


def test_each_task_has_its_times_and_its_skipped_calls(local):
    ship.delay_many((n,) for n in range(18))
    ship.delay(0)  # Merged while it waits, which skips no work.
    local.advance(10)
    local.drain()
    ship.delay(18), ship.apply_async([19], countdown=500)  # A countdown is no wait.
    ship.pause()
    local.advance(100)
    ship.delay(20)
    ship.resume()
    local.drain()
    local.advance(400)
    local.drain()
    ship.delay(1), ship(1), chain(ship.si(2), echo.si(1)).delay()
    (timing,) = timings(Overview(local.engine))
    assert (timing.task, timing.sample, timing.skipped) == (ship.name, 21, 3)
    assert 10 <= timing.wait.median <= timing.wait.p95 < 100
    assert 0 < timing.run.median <= timing.run.p95
    registry = CollectorRegistry()
    registry.register(JobCollector())
    assert registry.get_sample_value("celery_idem_skipped_calls", {"task": ship.name}) == 3
    labels = {"task": ship.name, "quantile": "0.95"}
    assert registry.get_sample_value("celery_idem_wait_seconds", labels) == timing.wait.p95
    assert registry.get_sample_value("celery_idem_run_seconds", labels) == timing.run.p95
