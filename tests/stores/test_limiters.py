"""The conformance suite for limiters: what every store must do with a `LimiterChange`."""

import random

import pytest

from celery_idem.model.limiters import LIMITERS, PLACED, QUEUED, LimiterState, Rules
from celery_idem.model.rows import NEVER, SECOND
from celery_idem.stores import Change, Claim, LimiterChange, Write
from celery_idem.stores.memory import MemoryStore

from ..support.crowd import together

LANE, OTHER = '["t","q"]', '["u","q"]'
HELD, READY, RUNNING = (f"{phase}|||{LANE}" for phase in ("held", "ready", "running"))
NOW = 1_800_000_000_000_001
ONE, RATE = Rules(capacity=1), Rules(interval=SECOND, lead=1000)


@pytest.fixture
def store(local):
    return local.engine.store


def change(store, rules=ONE, now=NOW, writes=(), claim=None, **what):
    return store.commit(Change("v", writes, claim=claim, limiters=[LimiterChange("L", now, rules, **what)]))


def hold(store, jobs, rules=ONE, **what):
    writes = [Write(job, "", HELD, 1, "", "data") for job in jobs]
    return change(store, rules, writes=writes, waits=[(job, 0) for job in jobs], **what)


def line(store):
    return tuple("".join(part.name for part in store.tagged("L", tag, -1, 100)) for tag in (PLACED, QUEUED))


def test_jobs_get_places_in_the_order_of_their_commits_whatever_the_senders_clocks_say(store):
    assert hold(store, "cb").woken == [("c", READY)]
    assert hold(store, "a", now=NOW - 60 * SECOND).woken == []
    assert [row.index for _, row in sorted(store.read(["a", "b", "c"]).items())] == [HELD, HELD, READY]
    assert [change(store, leaves=[job]).woken for job in "cba"] == [[("b", READY)], [("a", READY)], []]
    assert store.read(["L"]) == {} and line(store) == ("", "")


def test_one_commit_frees_a_place_and_claims_the_job_that_gets_it(store):
    hold(store, "ab")
    claim = Claim(READY, RUNNING, "t", 99, "pause")
    assert store.commit(Change("v", claim=claim)).claimed.id == "a"
    assert change(store, leaves=["a"], claim=claim).claimed.id == "b"


def test_a_release_that_is_sent_twice_frees_one_place(store):
    hold(store, "abc")
    change(store, leaves=["a"])
    assert change(store, leaves=["a", "stranger"]).woken == []
    assert line(store) == ("b", "c")


def test_a_job_that_gets_a_place_conflicts_with_whoever_read_it_before(store):
    hold(store, "ab")
    store.commit(Change("later", limiters=[LimiterChange("L", NOW, ONE, leaves=["a"])]))
    assert store.commit(Change("x", [Write("b", "v", HELD, 1, "", "edit")])).conflicts["b"].index == READY


def test_a_refused_take_applies_nothing_to_any_row_or_limiter(store):
    hold(store, "a")
    takes = [LimiterChange(id, NOW, ONE, take="b") for id in ("K", "L", "M")]
    reply = store.commit(Change("v", [Write("b", "", RUNNING, 1, "t", "data")], limiters=takes))
    assert (reply.refusal, reply.conflicts) == ("L", {})
    assert (store.read(["b", "K", "M"]), store.parts("K", ["b"]), line(store)) == ({}, {}, ("a", ""))


def test_a_conflict_changes_no_limiter_and_comes_before_a_refusal(store):
    hold(store, "ab")
    reply = change(store, take="c", leaves=["a"], writes=[Write("a", "stale", "", 0, "", "")])
    assert (list(reply.conflicts), reply.refusal, line(store)) == (["a"], "", ("a", "b"))


def test_a_rate_refuses_an_early_start_and_falls_due_when_it_can_give_a_place(store):
    assert hold(store, "ab", RATE).reminders == [("L", NOW + SECOND - RATE.lead)]
    assert change(store, RATE).reminders == []
    soonest = NOW + 500 + SECOND - RATE.lead
    assert change(store, RATE, NOW + 500, take="a", leaves=["a"]).reminders == [("L", soonest)]
    assert store.indexes()[LIMITERS] == soonest
    assert change(store, RATE, soonest - 1).woken == []
    assert change(store, RATE, soonest).woken == [("b", READY)]
    assert change(store, RATE, soonest, take="b").refusal == ""
    assert change(store, RATE, soonest + SECOND - 1, take="c").refusal == "L"


def test_a_clock_that_was_set_back_stops_a_rate_for_seconds_and_not_for_as_long(store):
    change(store, RATE, take="a", leaves=["a"])
    hold(store, "b", RATE, now=NOW - 3600 * SECOND)
    assert change(store, RATE, NOW - 3588 * SECOND).woken == [("b", READY)]


def test_only_tuning_changes_the_rules_and_a_lower_capacity_refuses_those_who_have_places(store):
    hold(store, "abc")
    assert change(store, Rules(3)).woken == []
    assert change(store, Rules(3), tunes=True).woken == [("b", READY), ("c", READY)]
    assert change(store, Rules(2), tunes=True, take="a").refusal == "L"


def test_a_job_whose_row_is_gone_keeps_no_place(store):
    hold(store, "abc")
    store.commit(Change("v", [Write("b", "v", "", 0, "", "")]))
    change(store, leaves=["a"])
    assert store.read(["L"])["L"].due <= NOW + 10
    assert change(store).woken == [("c", READY)]


def test_takes_from_many_threads_never_exceed_the_capacity_and_never_conflict(store):
    replies = together(12, lambda number: change(store, Rules(5), take=f"job{number}"))
    assert (
        sorted((reply.refusal, reply.conflicts is None) for reply in replies) == [("", True)] * 5 + [("L", False)] * 7
    )


@pytest.mark.stores("redis", "postgres", "mariadb", "sqlite")
@pytest.mark.parametrize("seed", range(2))
def test_every_store_takes_the_same_steps(store, seed):
    model, draw, now = MemoryStore(), random.Random(seed), NOW
    jobs = "abcdefgh"

    def seen(each):
        rows = each.read([*jobs, "L"]).values()
        limiter = [(row.counts, LimiterState.parse(row.data)) for row in rows if row.id == "L"]
        return {row.id: (row.index, row.due) for row in rows}, limiter, line(each)

    for number in range(120):
        now += draw.choice([0, 1, 300_000, 2 * SECOND, -5000, -20 * SECOND * (number % 40 == 0)])
        rules = Rules(
            draw.choice([0, 1, 3]), draw.choice([0, 0, 400_000]), draw.choice([0, 500_000]), draw.randrange(2)
        )
        step = LimiterChange("L", now, rules, draw.random() < 0.15, draw.sample([LANE, OTHER], draw.choice([0, 1])))
        step.take = draw.choice(jobs) if draw.random() < 0.3 else ""
        step.leaves = draw.sample(jobs, draw.randrange(4))
        step.waits = [(job, draw.choice([0, 0, 10 * number + at + 1])) for at, job in enumerate(draw.sample(jobs, 2))]
        step.waits = step.waits[: draw.randrange(3)]
        step.look_at, step.looked = draw.choice([NEVER, now + 5 * SECOND]), draw.random() < 0.3
        rows = model.read(jobs)
        writes = [Write(job, rows[job].version if job in rows else "", HELD, 1, "", "x") for job, _ in step.waits]
        commit = Change(f"v{number}", writes, limiters=[step])
        assert store.commit(commit) == model.commit(commit), number
        assert seen(store) == seen(model), number
