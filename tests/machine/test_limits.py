"""What `Limit` and pausing promise, on every store."""

import pytest

from celery_idem import ConfigError, Limit, RetryPolicy, chain, idempotent_task
from celery_idem.model.limiters import LIMITERS
from celery_idem.model.rows import Index, Phase
from celery_idem.runtime.limits import tune_limiters

from ..support import ledger
from ..support.tasks import add, echo, flaky

during = {}


@idempotent_task
def call(account, n=0):
    """While it runs, the test does what it has put into `during`."""
    attempt = ledger.note("call", f"{account}{n}")
    during.pop(f"{account}{n}", lambda: None)()
    return attempt


def limit(local, **limits):
    local.configure({"tasks": {f"*.{name}": {"limit": limit} for name, limit in limits.items()}})


def rows(local, phase):
    indexes = [name for name in local.engine.store.indexes() if Index.parse(name).phase is phase]
    return sum(local.engine.store.count([(name, 0, 2**62) for name in indexes])) if indexes else 0


def test_held_jobs_take_no_slot_and_no_attempt_and_keep_their_order(local):
    limit(local, call=Limit(concurrency=2))
    jobs = [call.delay("a", n) for n in range(6)]
    local.advance(3600)  # However long no worker comes, the line stays as it is.
    call.pause()
    local.drain()
    assert (rows(local, Phase.READY), {job.state for job in jobs}) == (2, {"PENDING"})
    call.resume()
    assert local.drain() == 6
    assert (ledger.values("call"), [job.get() for job in jobs]) == ([f"a{n}" for n in range(6)], [1] * 6)
    assert LIMITERS not in local.engine.store.indexes()


def test_a_busy_account_does_not_hold_up_another(local):
    limit(local, call=Limit(concurrency=1, per="account"))
    during["a0"] = lambda: (local.drain(), ledger.write("call", "a0 ends"))
    call.delay_many([("a", 0), ("a", 1), ("b", 0)])
    call.delay(account="b", n=1)
    local.drain()
    assert ledger.values("call") == ["a0", "b0", "b1", "a0 ends", "a1"]


def test_a_place_comes_back_after_a_crash_a_lost_lease_and_a_revocation(local):
    limit(local, call=Limit(concurrency=1))
    local.crash(call)
    during["a2"] = lambda: (local.advance(31), local.drain(), ledger.write("call", "zombie ends"))
    jobs = [call.delay("a", n) for n in range(5)]
    jobs[0].revoke()
    jobs[3].revoke()
    local.drain()
    assert ledger.values("call") == ["a1", "a2", "a4", "a1", "a2", "zombie ends"]
    assert rows(local, Phase.UPKEEP) == 0


def test_a_job_gives_up_its_place_between_retries(local):
    local.configure({"tasks": {"*.flaky": {"limit": Limit(concurrency=1), "retry": RetryPolicy(wait=60)}}})
    flaky.delay_many([("a", 1), ("b", 0)])
    local.drain()
    assert ledger.values("flaky") == ["a", "b"]
    local.advance(200)
    local.drain()
    assert ledger.values("flaky") == ["a", "b", "a"]


def test_a_rate_spaces_starts_and_saves_nothing_up(local):
    limit(local, call=Limit(rate="1/h"))
    call.delay_many(("a", n) for n in range(2))
    started = [local.drain()]
    for seconds in (3500, 100, 5300):
        local.advance(seconds)
        started.append(local.drain())
    call.delay_many(("b", n) for n in range(3))
    for seconds in (0, 3500, 36000, 3500, 100):
        local.advance(seconds)
        started.append(local.drain())
    assert started == [1, 0, 1, 0, 1, 0, 1, 0, 1]


def test_tasks_that_share_a_name_share_the_strictest_limit(local):
    limit(local, call=Limit(name="api"), echo=Limit(rate="1/h", name="api"), add=Limit(rate="9/s", name="api"))
    call.delay("a"), add.delay(1, 2), echo.delay(1)
    for _ in range(3):
        assert local.drain() == 1
        local.advance(3500)
        assert local.drain() == 0
        local.advance(100)


def test_a_worker_enforces_a_limit_that_the_sender_did_not_know(local):
    call.delay_many(("a", n) for n in range(3))
    limit(local, call=Limit(rate="1/h"))
    local.drain()
    assert ledger.values("call") == ["a0"]
    local.advance(3600)
    local.drain()
    assert [(entry.value, entry.attempt) for entry in ledger.read("call")] == [("a0", 1), ("a1", 1)]


@pytest.mark.parametrize("new", [None, Limit(concurrency=2)])
def test_waiting_jobs_follow_a_limit_that_was_lifted(local, new):
    limit(local, call=Limit(rate="1/d"))
    call.delay_many(("a", n) for n in range(4))
    assert local.drain() == 1
    limit(local, call=new)
    tune_limiters(local.engine)
    local.advance(1)
    assert local.drain() == 3


def test_joining_a_line_cannot_be_starved_by_the_jobs_that_pass_the_gate(local, monkeypatch):
    limit(local, call=Limit(rate="1/h"))
    call.delay_many(("a", n) for n in range(4))
    commit, tries = local.engine.store.commit, []

    def after_a_start(change):
        tries.append(change)
        with monkeypatch.context() as patch:
            patch.setattr(local.engine.store, "commit", commit)
            local.advance(3600)
            local.drain()
        return commit(change)

    with monkeypatch.context() as patch:
        patch.setattr(local.engine.store, "commit", after_a_start)
        call.delay_many(("b", n) for n in range(3))
    assert len(tries) == 1


@pytest.mark.parametrize("meddling_at", range(4))
def test_a_job_that_joins_as_the_line_empties_is_not_left_behind(local, monkeypatch, meddling_at):
    limit(local, call=Limit(concurrency=1))
    call.delay_many([("a", 0), ("a", 1)])
    commit, commits = local.engine.store.commit, []

    def meddled(change):
        commits.append(change)
        if len(commits) == meddling_at + 1:
            call.delay("b")
        return commit(change)

    monkeypatch.setattr(local.engine.store, "commit", meddled)
    local.drain()
    assert ledger.values("call") == ["a0", "a1", "b0"]
    assert rows(local, Phase.UPKEEP) == rows(local, Phase.FLAG) == 0


def test_pausing_holds_a_task_also_as_a_step(local):
    add.pause()
    add.pause()
    flow, job = chain(echo.si(1), add.s(2), echo.s()).delay(), add.delay(5, 5)
    local.drain()
    assert (ledger.values("echo"), ledger.read("add"), job.state) == ([1], [], "PENDING")
    add.resume()
    local.drain()
    assert (flow.get(), job.get()) == (3, 10)


def test_a_paused_task_does_not_hold_up_those_that_share_its_limit(local):
    shared = Limit(concurrency=1, name="api")
    limit(local, call=shared, echo=shared)
    call.delay_many(("a", n) for n in range(30))
    call.pause()
    echo.delay_many([(1,), (2,)])
    local.drain()
    assert (ledger.values("echo"), ledger.read("call")) == ([1, 2], [])
    during["a0"] = lambda: (local.drain(), ledger.write("call", "a0 ends"))
    call.resume()
    local.drain()
    assert ledger.values("call") == ["a0", "a0 ends", *(f"a{n}" for n in range(1, 30))]


@pytest.mark.parametrize(
    "wrong",
    [
        {"concurrency": 0},
        {"concurrency": True},
        {"rate": "0/s"},
        {"rate": "5/week"},
        {"rate": "0.00001/d"},
        {"per": ""},
    ],
)
def test_a_wrong_limit_is_refused_by_name(wrong):
    with pytest.raises(ConfigError, match=f"Limit.{next(iter(wrong))}"):
        Limit(**wrong)
