"""Lists of limits, `per` as a function, and the promise that no period admits more than a rate."""

import random
from collections import Counter

import pytest

from celery_idem import BadArguments, ConfigError, Limit, idempotent_task
from celery_idem.model.limiters import LIMITERS
from celery_idem.model.rows import SECOND
from celery_idem.runtime.limits import tune_limiters
from celery_idem.runtime.sweeper import sweep

from ..support.crowd import lanes
from ..support.faults import intercepted

starts, during, now = [], {}, [0.0]


@pytest.fixture(autouse=True)
def afresh():
    for each in (starts, during):
        each.clear()


def body(tenant, n=0):
    starts.append((tenant, n, now[0]))
    during.pop((tenant, n), lambda: None)()


call, other = (idempotent_task(name=f"several.{name}")(body) for name in ("call", "other"))


def limit(local, value):
    local.configure({"tasks": {"several.*": {"limit": value}}})


def started():
    return [f"{tenant}{n}" for tenant, n, _ in starts]


def test_a_task_has_a_limit_for_each_tenant_and_an_overall_rate_at_once(local):
    limit(local, [Limit(rate="1/m"), Limit(concurrency=1, per="tenant")])
    call.delay_many([("a", 0), ("a", 1), ("a", 2), ("b", 0)])
    counts = []
    for _ in range(4):
        local.drain()
        counts.append(len(starts))
        local.advance(60)
    assert (counts, started()) == ([1, 2, 3, 4], ["a0", "b0", "a1", "a2"])
    local.drain()
    assert LIMITERS not in local.engine.store.indexes()


def test_a_job_that_waits_for_its_tenant_keeps_no_place_from_other_tenants(local):
    limit(local, [Limit(concurrency=2), Limit(concurrency=1, per="tenant")])
    call.delay_many([("a", 0), ("a", 1), ("b", 0), ("c", 0)])
    during["a", 0] = lambda: (local.drain(), starts.append(("a0 ends", "", 0)))
    during["b", 0] = lambda: (local.drain(), starts.append(("b0 ends", "", 0)))
    local.drain()
    assert started() == ["a0", "b0", "b0 ends", "c0", "a0 ends", "a1"]


def test_a_restarted_worker_changes_the_right_one_of_a_list(local):
    limit(local, [Limit(concurrency=1, per="tenant"), Limit(rate="1/d")])
    call.delay_many((tenant,) for tenant in "abc")
    local.drain()
    limit(local, [Limit(concurrency=1, per="tenant"), Limit(rate="1/m")])
    tune_limiters(local.engine)
    local.advance(60)
    local.drain()
    assert started() == ["a0", "b0"]


def test_a_lower_limit_holds_for_jobs_that_were_let_through_under_the_old_one(local):
    limit(local, Limit(concurrency=5))
    call.delay_many(("a", n) for n in range(4))
    limit(local, Limit(concurrency=1))
    seen = []
    for n in range(4):
        during["a", n] = lambda: (before := len(starts), local.drain(), seen.append(len(starts) - before))
    local.drain()
    assert seen == [0] * 4


def test_a_queue_with_no_worker_keeps_a_shared_place_for_seconds_only(local):
    limit(local, Limit(concurrency=1, name="api"))
    for n in range(3):
        call.apply_async(("stranded", n), queue="nobody")
    other.delay("served")
    local.advance(6)
    sweep(local.engine, lambda phase: True)
    local._run_next(next(lane for lane in lanes(local) if "nobody" not in lane))
    assert started() == ["served0"]
    local.drain()
    assert started()[1:] == ["stranded0", "stranded1", "stranded2"]


def test_a_commit_that_is_sent_twice_takes_and_frees_one_place(local):
    limit(local, Limit(concurrency=1, rate="1/m"))
    counts = []
    with intercepted(
        local.engine.store, "commit", lambda real, change: real(change) if change.claim else twice(real, change)
    ):
        call.delay_many(("a", n) for n in range(3))
        for _ in range(3):
            local.drain()
            counts.append(len(starts))
            local.advance(60)
    assert (counts, started()) == ([1, 2, 3], ["a0", "a1", "a2"])


def twice(commit, change):
    commit(change)
    return commit(change)


@pytest.mark.stores("memory")
def test_per_may_be_a_function_of_the_arguments(local):
    limit(local, Limit(rate="1/h", per=lambda tenant, n: tenant["host"]))
    call.delay_many([({"host": "x"}, 0), ({"host": "x"}, 1), ({"host": "y"},)])
    local.drain()
    assert [(tenant["host"], n) for tenant, n, _ in starts] == [("x", 0), ("y", 0)]
    with pytest.raises(BadArguments, match=r"Limit.per function of several.call raised KeyError"):
        call.delay({})
    limit(local, Limit(rate="1/h", per=lambda tenant: tenant))
    with pytest.raises(BadArguments, match=r"take the task's arguments: \(tenant, n\)"):
        call.delay("x")


@pytest.mark.stores("memory")
@pytest.mark.parametrize("wrong", [[Limit(name="a"), Limit(name="a")], [Limit(), 5], "20/s"])
def test_a_wrong_list_is_refused(local, wrong):
    with pytest.raises(ConfigError, match="limit"):
        limit(local, wrong)


@pytest.mark.stores("memory")
@pytest.mark.parametrize(("rate", "period"), [(20, 1), (5, 1), (1, 1), (100, 1), (90, 60)])
@pytest.mark.parametrize("outages", [False, True])
def test_no_period_admits_more_than_the_rate_and_a_backlog_gets_nine_tenths(local, monkeypatch, rate, period, outages):
    """Time is simulated. A job reaches a worker 10 to 40 ms after its place; in an outage none does."""
    limit(local, Limit(rate=f"{rate}/{'s' if period == 1 else 'm'}"))
    began, draw, store = local.engine.clock.now(), random.Random(rate), local.engine.store
    monkeypatch.setattr(local.engine.clock, "now", lambda: began + round(now[0] * SECOND))
    now[0], count, arrivals = 0, max(20, 3 * rate), []
    call.delay_many(("a", n) for n in range(count))
    while len(starts) < count:
        now[0] += 0.005
        if store.indexes().get(LIMITERS, 0) <= local.engine.clock.now():
            sweep(local.engine, lambda phase: True)
        ready = sum(store.count([(f"ready|||{lane}", 0, 2**62) for lane in lanes(local)]))
        arrivals += [now[0] + draw.uniform(0.01, 0.04) for _ in range(ready - len(arrivals))]
        for arrival in [at for at in arrivals if at <= now[0] and not (outages and now[0] % 2 > 1.2)]:
            arrivals.remove(arrival)
            local._run_next(*lanes(local))
    times = [time for *_, time in starts]
    assert min(later - first for first, later in zip(times, times[rate:], strict=False)) >= period - 1e-4
    assert outages or (count - 1) / times[-1] >= 0.9 * rate / period
    assert set(Counter(started()).values()) == {1}
