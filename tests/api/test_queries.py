"""`find_jobs` selects exactly the jobs that match, and acts on each of them once."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from celery_idem import JobNotFound, Limit, RetryPolicy, chain, find_jobs, get_job, idempotent_task, step
from celery_idem.api.queries import ACTIONS, PAGE

from ..support import ledger
from ..support.incident import GatewayDown, charge, wire
from ..support.tasks import broken, echo

MANY = 2 * PAGE + 30


@idempotent_task(retry=RetryPolicy(wait=lambda error, attempt: 1000 if attempt == 1 else 500))
def hopeless(number):
    ledger.note("hopeless", number)
    raise ConnectionError(number)


@idempotent_task(limit=Limit(concurrency=3))
def limited(number):
    ledger.note("limited", number)


def ids(jobs):
    return [job.id for job in jobs]


def test_each_filter_selects_its_jobs_latest_first(local):
    old = broken.delay("old")
    local.drain()
    local.advance(3600)
    done, declined = echo.delay(1), charge.delay(1)
    local.drain()
    local.advance(10)
    waiting = echo.apply_async([2], queue="low")
    wire.pause()

    assert ids(find_jobs())[::3] == ids([waiting, old])
    for terms, expected in [
        ({"task": echo}, [waiting, done]),
        ({"task": "pay.*"}, [declined]),
        ({"state": "FAILURE"}, [declined, old]),
        ({"queue": "low"}, [waiting]),
        ({"error": GatewayDown}, [declined]),
        ({"error": "ValueError"}, [old]),
        ({"error": "ValueError", "task": charge}, []),
        ({"state": "FAILURE", "since": timedelta(minutes=5)}, [declined]),
        ({"state": "FAILURE", "since": datetime.now(timezone.utc) - timedelta(minutes=30)}, [declined]),
        ({"state": "FAILURE", "since": datetime(1900, 1, 1, tzinfo=timezone.utc)}, [declined, old]),
        ({"since": datetime(9000, 1, 1, tzinfo=timezone.utc)}, []),
    ]:
        assert (ids(find_jobs(**terms)), find_jobs(**terms).count()) == (ids(expected), len(expected)), terms


def test_a_wrong_filter_is_refused_by_name(local):
    with pytest.raises(ValueError, match="'failed' is not a state"):
        find_jobs(state="failed")
    with pytest.raises(ValueError, match="since"):
        find_jobs(since="yesterday")
    with pytest.raises(TypeError, match="task"):
        find_jobs(task=print)


def test_paging_meets_every_job_once_even_when_all_are_due_at_one_time(local):
    eta = datetime.now(timezone.utc) + timedelta(hours=1)
    sent = [echo.apply_async([n], eta=eta, queue=("low", "celery")[n % 2]) for n in range(60)]
    flow = chain(echo.si("first"), echo.si("second")).delay()
    found = ids(find_jobs())
    assert found[:60] == sorted(ids(sent), reverse=True)
    assert len(found) == len(set(found)) == find_jobs(since=60).count() == 62
    assert ids(find_jobs(state="STARTED", since=60)) == [flow.id]
    place = (round(eta.timestamp() * 1e6), found[24])
    assert ids(replace(find_jobs(), before=place)) == found[25:]


def test_a_bulk_retry_takes_every_page_and_skips_unknown_outcomes(local):
    broken.delay_many((n,) for n in range(MANY))
    local.crash(wire)
    unknown = wire.delay(5)
    local.drain()
    ledger.set_flag("mended")
    assert find_jobs(state="FAILURE").retry() == MANY
    assert local.drain() == MANY
    assert ids(find_jobs(state="FAILURE")) == [unknown.id]
    assert ledger.values("wired") == [5]


def test_a_bulk_retry_does_not_chase_jobs_that_fail_again_meanwhile(local):
    hopeless.delay_many((n,) for n in range(MANY))
    local.drain()
    for _ in find_jobs(hopeless).steps(ACTIONS["retry"]):
        local.drain()
    assert sorted(ledger.values("hopeless")) == sorted([*range(MANY)] * 2)


def test_a_bulk_revoke_misses_no_job_that_moves_meanwhile(local):
    for n in range(MANY):
        echo.apply_async([n], countdown=100)
    limited.delay_many((n,) for n in range(MANY))
    echo.pause()
    limited.pause()
    for _ in find_jobs(state="PENDING").steps(ACTIONS["revoke"]):
        local.advance(200)
        local.drain()
    assert find_jobs(state="REVOKED").count() == find_jobs().count() == 2 * MANY


def test_a_job_that_stops_matching_before_its_turn_is_left_alone(local):
    broken.delay_many((n,) for n in range(MANY))
    local.drain()
    selection = find_jobs(state="FAILURE")
    next_in_line = list(selection)[PAGE]
    steps = selection.steps(ACTIONS["forget"])
    next(steps)
    next_in_line.resolve("by hand")
    assert sum(changed for changed, _ in steps) == MANY - PAGE - 1
    assert ids(find_jobs()) == [next_in_line.id]


def test_forgetting_in_bulk_frees_keys_and_leaves_flows_that_still_run(local):
    done = echo.delay(1)
    local.drain()
    flow = chain(broken.si("a"), echo.si(2)).delay()
    assert find_jobs(state="STARTED").forget() == 0
    assert find_jobs(echo).forget() == 1
    with pytest.raises(JobNotFound):
        done.get()
    assert not echo.delay(1).duplicate
    assert flow.state == "STARTED"


def test_retrying_all_failures_resumes_each_flow_without_repeating_a_step(local):
    flows = [chain(echo.si(n), broken.si(n), echo.si(f"after {n}")).delay() for n in range(60)]
    local.drain()
    ledger.set_flag("mended")
    find_jobs(state="FAILURE").retry()
    assert local.drain() == 120
    assert [flow.get() for flow in flows] == [f"after {n}" for n in range(60)]


@pytest.mark.parametrize("action", ["revoke", "forget"])
def test_stopping_steps_in_bulk_spares_the_undos_that_it_sets_off(local, action):
    limited.pause()
    chain(step(echo.si("charge"), undo=echo.si("refund")), limited.si(1)).delay()
    local.drain()
    assert getattr(find_jobs(state="PENDING"), action)() == 1
    local.drain()
    assert ledger.values("echo") == ["charge", "refund"]


@pytest.mark.stores("memory")
def test_the_large_arguments_of_a_job_that_was_deleted_after_being_listed_are_not_found(local):
    echo.delay("x" * 5000)
    [listed] = find_jobs()
    get_job(listed.id).forget()
    with pytest.raises(JobNotFound):
        assert listed.args
