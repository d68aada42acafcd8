"""Rows that many processes write cost each of them the same round trips, however many they are."""

import time
from collections import Counter

import pytest

from celery_idem import Batch, Limit, chain, current_job, idempotent_task, step
from celery_idem.runtime.sweeper import sweep

from ..support.crowd import counted, lanes, together, work
from ..support.faults import assert_consistent

pytestmark = pytest.mark.stores("memory", "redis", "postgres")
DELAY = 0.005
ran, inside, peaks = Counter(), set(), []


@pytest.fixture(autouse=True)
def afresh():
    for each in (ran, inside, peaks):
        each.clear()


@idempotent_task
def job(account, n=0):
    inside.add((account, n))
    peaks.append(len(inside))
    time.sleep(DELAY)
    inside.remove((account, n))
    ran[account, n] += 1


@idempotent_task(ttl=0, key="name")
def refresh(name, edit=0):
    ran[name] += 1


@idempotent_task
def parent(n):
    current_job().batch.add([job.si("child", n), job.si("twin", n % 3)])


def limit(local, value):
    local.configure({"tasks": {job.name: {"limit": value}}})


def trips_for_each(local, slots, jobs):
    [lane] = lanes(local)
    with counted(local.engine.store, DELAY) as trips:
        together(slots, lambda _: work(local, lane))
    return (len(trips) - slots) / jobs


@pytest.mark.parametrize(
    ("value", "trips"),
    [
        (Limit(concurrency=10_000), 1),
        (Limit(concurrency=5), 1),
        (Limit(concurrency=2, per="account"), 1),
        (Limit(ordered=True, per="account"), 1),
        (Limit(rate="1000000/s"), 2),
    ],
    ids=["loose", "tight", "per", "ordered", "rate"],
)
def test_a_limit_costs_a_hundred_slots_what_it_costs_one(local, value, trips):
    limit(local, value)
    job.delay_many((n % 20, n) for n in range(200))
    assert trips_for_each(local, 100, 200) <= trips * 1.1
    local.drain()
    assert (len(ran), set(ran.values())) == (200, {1})
    assert max(peaks) <= (value.concurrency or 100) * (20 if value.per else 1)


@pytest.mark.parametrize("value", [Limit(concurrency=2, per="account"), Limit(rate="2/m", per="account")])
def test_senders_under_a_limit_need_one_round_trip_for_each_chunk(local, value):
    limit(local, value)
    job.delay("warm")
    with counted(local.engine.store, DELAY) as trips:
        job.delay_many([(n, 0) for n in range(100)])
        assert len(trips) <= 2  # A busy machine can cut a chunk short.
        trips.clear()
        together(30, lambda n: job.delay(n % 2, n + 1))
    assert len(trips) == 30


def test_limiters_that_fall_due_cost_the_sweeper_a_commit_for_each_page(local):
    limit(local, Limit(rate="2/m", per="account"))
    job.delay_many((account, n) for n in range(2) for account in range(100))
    work(local, *lanes(local))
    local.advance(31)
    with counted(local.engine.store) as trips:
        advanced, _ = sweep(local.engine, lambda phase: True, seconds=60)
    assert advanced == 100 and len(trips) <= 4
    work(local, *lanes(local))
    assert len(ran) == 200


@pytest.mark.parametrize("edits", [False, True])
def test_senders_of_one_key_that_never_stops_running_do_not_race(local, edits):
    refresh.delay("page")
    [lane], senders = lanes(local), list(range(1, 61))

    def act(number):
        if number:
            for turn in range(3):
                refresh.delay("page", edits and number * 3 + turn)
            senders.remove(number)
        while senders and not number:
            work(local, lane)

    with counted(local.engine.store, DELAY) as trips:
        together(61, act)
    assert len(trips) / 180 <= 7
    local.drain()
    assert_consistent(local.engine.store)


@pytest.mark.parametrize("have_run", [False, True])
def test_members_that_add_to_one_batch_and_end_in_it_do_not_race(local, have_run):
    if have_run:
        job.delay_many(("child", n) for n in range(60))
        local.drain()
    with Batch() as batch:
        batch.add(parent.si(n) for n in range(60))
    assert trips_for_each(local, 60, 60) <= 13
    assert trips_for_each(local, 60, 63) <= 1.5
    local.drain()
    assert (batch.job.get()["total"], batch.job.get()["succeeded"], set(ran.values())) == (123, 123, {1})
    assert_consistent(local.engine.store)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("undo", [False, True])
def test_chains_that_share_a_step_do_not_race(local, has_run, undo):
    shared = step(job.si("shared"), undo=job.si("undo")) if undo else job.si("shared")
    if has_run:
        chain(shared, refresh.si("first")).delay()
        local.drain()
    with counted(local.engine.store, DELAY) as trips:
        flows = together(60, lambda n: chain(shared, job.si("own", n)).delay())
    assert len(trips) / 60 <= 8
    local.drain()
    assert ({flow.state for flow in flows}, ran["shared", 0]) == ({"SUCCESS"}, 1)
