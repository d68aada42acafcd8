"""Chains, groups and chords: their order, results, failures and identity."""

import celery
import pytest
import redis

from celery_idem import PER_CALL, Deadlock, RetryPolicy, chain, chord, group, idempotent_task
from celery_idem.model.stored import encode

from ..support import ledger, servers
from ..support.faults import assert_consistent, intercepted, records, rival_at
from ..support.ledger import until
from ..support.tasks import add, blocked, broken, callback, echo, flaky
from .flow_tasks import brief, constant, ran
from .test_states import begin, sync

local_stores = pytest.mark.stores("memory", "redis", "postgres")


@idempotent_task(key=PER_CALL)
def each_time(name):
    ledger.note("each time", name)


@idempotent_task(bind=True)
def becomes(self, me, other):
    raise self.replace(chain(becomes.si(other, me)))


@idempotent_task(bind=True, ttl=0)
def becomes_itself(self, name):
    raise self.replace(chain(echo.si(name), becomes_itself.si(name)))


@idempotent_task(bind=True)
def becomes_its_caller(self, name):
    raise self.replace(chain(calls_back.si(name)))


@idempotent_task(retry=RetryPolicy(attempts=1))
def calls_back(name):
    return becomes_its_caller(name)


@celery.shared_task
def plain():
    pass


def test_flows_nest_and_pass_results_on(local):
    job = chain(add.s(1, 2), group(add.s(10), chain(add.s(20), add.s(1)), echo.si("si")), callback.s()).delay()
    local.drain()
    assert job.get() == [13, 24, "si"]
    assert job.status == {"id": job.id, "total": 3, "succeeded": 3, "failed": 0, "cancelled": 0, "closed": True}


@local_stores
def test_an_empty_group_succeeds_and_its_callback_runs_once(local):
    jobs = [group().delay(), chord([], callback.s()).delay(), chord([], callback.s()).delay()]
    local.drain()
    assert [job.get() for job in jobs] == [[]] * 3
    assert ran() == [("callback", [])]


@local_stores
def test_celerys_canvases_are_members_like_any_other(local):
    inner = celery.chord([add.s(1), add.s(2)], callback.s())
    job = chain(add.s(1, 1) | add.s(1), inner, celery.group(echo.s(), echo.si(0))).delay()
    local.drain()
    assert job.get() == [[4, 5], 0]


@pytest.mark.stores("memory")
def test_a_plain_task_or_too_deep_a_flow_is_refused_before_anything_is_sent(local):
    with pytest.raises(TypeError, match="plain"):
        chain(echo.si(1), group(echo.si(2), plain.si())).delay()
    flow = echo.si(1)
    for depth in range(100):
        flow = (chain, group)[depth % 2]([flow])
    with pytest.raises(ValueError, match="100"):
        chain(flow).delay()
    assert records(local.engine.store) == {}
    job = flow.delay()
    local.drain()
    assert str(job.get()) == "[" * 50 + "1" + "]" * 50


@local_stores
def test_a_finished_step_is_skipped_and_one_in_progress_is_awaited(local):
    add(1, 2)
    end = begin(local, echo.delay(3))
    job = chain(add.s(1, 2), echo.s(), callback.s()).delay()
    assert (local.drain(), job.state) == (0, "STARTED")
    end()
    assert (local.drain(), job.get()) == (1, "elsewhere")


@local_stores
def test_with_ttl_0_the_next_run_is_awaited(local):
    end = begin(local, sync.delay("s"))
    job = chain(sync.si("s"), callback.s()).delay()
    end()
    assert (local.drain(), job.get()) == (2, "s")


@local_stores
def test_a_failure_stops_its_chain_but_no_sibling_and_on_failure_runs_once(local):
    flow = chord([chain(broken.si("a"), echo.si("b")), echo.si("c")], callback.s(), on_failure=callback.s("alert"))
    job = flow.delay()
    local.drain()
    flow.delay()
    local.drain()
    assert (job.state, repr(job.result)) == ("FAILURE", "ValueError('a')")
    assert (ledger.values("echo"), ledger.values("callback"), ledger.values("broken")) == (["c"], [], ["a", "a"])
    assert [(status["id"], status["failed"]) for status in ledger.values("alert")] == [(job.id, 1)]


@local_stores
def test_a_group_fails_only_once_all_its_members_have_ended(local):
    job = group(broken.si("a"), echo.si("late").set(countdown=100)).delay()
    local.drain()
    assert job.state == "STARTED"
    local.advance(101)
    local.drain()
    assert (job.state, [member.state for member in job.members()]) == ("FAILURE", ["FAILURE", "SUCCESS"])


@local_stores
def test_a_callback_is_keyed_by_its_group_and_not_by_equal_results(local):
    for name in ("first", "second", "first"):
        chord([constant.si(name)], callback.s()).delay()
        group(broken.si(name), on_failure=callback.s("alert")).delay()
        local.drain()
    assert ledger.values("callback") == [[0], [0]]
    assert len(ledger.read("alert")) == 2


@local_stores
def test_a_flow_sent_twice_is_one_flow_exactly_when_each_step_would_be_one_job(local):
    def is_one(*steps):
        first, second = chain(*steps).delay(), chain(*steps).delay()
        assert (first == second) == second.duplicate
        return second.duplicate

    assert is_one(echo.si(1), group(add.s(1), add.s(y=2)))
    assert not is_one(echo.si(1), each_time.si("a"))
    assert not is_one(echo.si(1), group(sync.si("a")))
    assert chain(add.si(1, 2)).delay() == chain(add.si(y=2, x=1)).delay() != group(add.si(1, 2)).delay()
    local.drain()
    assert (ledger.values("echo"), ledger.values("each time")) == ([1], ["a", "a"])


@local_stores
def test_a_flow_is_remembered_as_long_as_its_shortest_lived_step(local):
    flow = chain(echo.si(1), brief.si("b"))
    flow.delay()
    local.drain()
    assert flow.delay().duplicate
    local.advance(61)
    assert not flow.delay().duplicate
    local.drain()
    assert ran() == [("echo", 1), ("brief", "b"), ("brief", "b")]


@local_stores
def test_jobs_that_would_wait_for_each_other_fail_visibly(local):
    jobs = [becomes.delay("a", "b"), becomes.delay("b", "a"), becomes_itself.delay("c"), becomes_its_caller.delay("d")]
    local.drain()
    assert [(job.state, type(job.result)) for job in jobs] == [("FAILURE", Deadlock)] * 4


@local_stores
def test_a_group_ends_whenever_its_last_two_members_overtake_each_other(local):
    for point in range(20):
        job = chord([echo.si(f"a{point}"), echo.si(f"b{point}")], callback.s()).delay()
        first, second = (begin(local, member) for member in next(job.members()).members())
        with rival_at(local.engine.store, point, second) as overtaken:
            first()
        if not overtaken:
            break
        assert_consistent(local.engine.store)
        assert (local.drain(), job.state) == (1, "SUCCESS")
    assert 2 <= point < 19


@pytest.mark.stores("memory")
def test_a_chain_of_5000_steps_costs_bytes_and_commits_in_proportion(local):
    def cost(length):
        sizes = []

        def measured(real, change):
            sizes.append(len(encode(change)))
            return real(change)

        with intercepted(local.engine.store, "commit", measured):
            job = chain(constant.si(f"{length:04}-{n:04}") for n in range(length)).delay()
            assert (local.drain(), job.get()) == (length, 0)
        return len(sizes), sum(sizes)

    for short, long in zip(cost(500), cost(5000), strict=True):
        assert 9 < long / short < 10.5


def test_flows_keep_their_order_on_workers_when_every_message_is_doubled(site):
    site.configure({"lease": 20}, imports=[__name__])
    double = """
from celery_idem.compat.publishing import Publisher
publish = Publisher.publish
Publisher.publish = lambda *args: (publish(*args), publish(*args))
app.worker_main(["worker", "--concurrency=3", "--without-mingle", "--without-gossip"])
"""
    three = chord([echo.si(1), echo.si(2), blocked.si("go")], callback.s()).delay()
    retried = chain(flaky.si("first", 2), callback.s("second")).delay()
    chords = [chord([add.si(n, 1), add.si(n, 2)], callback.s(f"inner {n}")) for n in (10, 20)]
    nested = chord(chords, callback.s("outer")).delay()
    site.engine.waker.flush()
    servers.need("redis")
    with redis.Redis.from_url(servers.URLS["redis"]) as broker:
        queue = f"{site.name}:celery"
        broker.rpush(queue, *until(lambda: broker.lrange(queue, 0, -1)))
    site.python(double)

    assert nested.get(60) == [[11, 12], [21, 22]]
    assert retried.get(60) == "first"
    until(lambda: three.state == "STARTED" and len(ledger.read("echo")) == 2 and ledger.read("blocked"))
    assert not ledger.read("callback")
    ledger.set_flag("go")
    assert three.get(60) == [1, 2, "go"]
    order = [entry.what for entry in ledger.read()]
    assert [what for what in order if what in ("flaky", "second")] == ["flaky"] * 3 + ["second"]
    assert [what for what in order if what in ("unblocked", "callback")] == ["unblocked", "callback"]
    assert (order.count("echo"), order.count("add"), order.count("outer")) == (2, 4, 1)


@local_stores
def test_an_empty_chain_passes_the_result_before_it_on(local):
    jobs = [chain(echo.si(number), chain([]), add.s(10)).delay() for number in (1, 2)]
    local.drain()
    assert [job.result for job in jobs] == [11, 12]
