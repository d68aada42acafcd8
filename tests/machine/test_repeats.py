"""A chain that asks twice for one keyed job is refused, where it used to skip the second step and report success."""

import re

import celery
import pytest

from celery_idem import PER_CALL, BadArguments, chain, find_jobs, group, idempotent_task

from ..support import ledger
from ..support.tasks import echo
from ..support.workflows import start

in_memory = pytest.mark.stores("memory")
REFUSAL = r"twice.*test_repeats\.attempt.*PER_CALL"


@idempotent_task
def attempt(invoice):
    ledger.write("attempt", invoice)
    return invoice


@idempotent_task(key=PER_CALL)
def each_call(invoice):
    return attempt.run(invoice)


@idempotent_task(ttl=0)
def each_change(invoice):
    return attempt.run(invoice)


@celery.shared_task
def plain(value):
    return value


KNOWN = {
    "own steps": lambda: chain(attempt.si(7), echo.si(1), attempt.si(7).set(countdown=86400), echo.si(2)),
    "nested": lambda: chain(chain(attempt.si(7), echo.si(1)), group(attempt.si(7))),
    "in a group": lambda: group(echo.si(1), chain(attempt.s(7), attempt.si(invoice=7))),
    "Celery's": lambda: celery.chain(attempt.si(7), echo.si(1), attempt.si(7).set(countdown=86400), echo.si(2)),
}
FOUND_LATER = {
    "second takes a result": lambda: chain(attempt.si(7), attempt.s(), echo.si(2)),
    "first takes a result": lambda: chain(echo.si(7), attempt.s(), attempt.si(7), echo.si(2)),
    "second is nested": lambda: chain(attempt.si(7), chain(echo.s(), attempt.s()), echo.si(2)),
    "first is nested": lambda: chain(chain(echo.si(7), attempt.s()), attempt.s(), echo.si(2)),
    "second is in a group": lambda: chain(attempt.si(7), group(echo.s(), chain(attempt.s())), echo.si(2)),
    "second is a member": lambda: chain(attempt.si(7), group(attempt.s()), echo.si(2)),
    "first is in a group": lambda: chain(echo.si(7), group(attempt.s()), attempt.si(7), echo.si(2)),
}


@in_memory
@pytest.mark.parametrize("shape", KNOWN)
def test_steps_that_are_known_to_be_equal_are_refused_before_anything_is_sent(local, shape):
    with pytest.raises(BadArguments, match=REFUSAL):
        KNOWN[shape]().delay()
    assert find_jobs().count() == 0


@pytest.mark.stores("memory", "redis")
@pytest.mark.parametrize("done_before", [False, True])
@pytest.mark.parametrize("shape", FOUND_LATER)
def test_a_step_that_turns_out_equal_fails_its_chain_and_no_retry_runs_it(local, shape, done_before):
    if done_before:
        attempt(7)
    job = FOUND_LATER[shape]().delay()
    for go_on in (local.drain, job.retry, find_jobs(state="FAILURE").retry, FOUND_LATER[shape]().delay):
        go_on()
        local.drain()
        with pytest.raises(BadArguments, match=REFUSAL):
            job.get(0)
    assert ledger.values("attempt") == [7]
    assert 2 not in ledger.values("echo")


@in_memory
@pytest.mark.parametrize("between", [echo, plain])
def test_a_step_that_turns_out_equal_ends_one_of_celerys_chains(local, between):
    celery.chain(attempt.si(7), attempt.si(8), between.si(7), attempt.s(), echo.si(2)).delay()
    local.drain()
    [refused] = find_jobs(attempt, "FAILURE")
    assert re.search(REFUSAL, refused.snapshot.error.message)  # As the dashboard shows it, after masking.
    assert (ledger.values("attempt"), 2 in ledger.values("echo")) == ([7, 8], False)
    find_jobs(state="FAILURE").retry()
    local.drain()
    assert ledger.values("attempt") == [7, 8]


def test_on_real_workers_the_chain_fails_at_the_repeated_step_until_a_person_resolves_it(site):
    site.configure({"lease": 20}, imports=["tests.support.tasks", __name__])
    site.worker(concurrency=1, wait=False)
    job = FOUND_LATER["second takes a result"]().delay()
    with pytest.raises(BadArguments, match=REFUSAL):
        job.get(60)
    next(job.members("FAILURE")).resolve()
    assert (job.get(30), ledger.values("attempt")) == (2, [7])


@in_memory
@pytest.mark.parametrize("task", [each_call, each_change], ids=["PER_CALL", "ttl=0"])
@pytest.mark.parametrize("make", [chain, celery.chain], ids=["ours", "Celery's"])
def test_per_call_and_ttl_0_steps_run_each_time(local, task, make):
    make(task.si(7), task.si(7), task.s(), make(task.s(), task.si(7))).delay()
    local.drain()
    assert ledger.values("attempt") == [7] * 5


@in_memory
def test_steps_with_their_own_idempotency_keys_each_run(local):
    job = chain(attempt.si(7).set(idempotency_key=f"7, try {n}") for n in range(3)).delay()
    local.drain()
    assert job.successful()
    assert ledger.values("attempt") == [7] * 3


@in_memory
def test_chains_side_by_side_may_share_a_job(local):
    job = chain(group(chain(attempt.si(7), echo.si(n)) for n in range(2)), echo.s()).delay()
    local.drain()
    assert (job.get(), ledger.values("attempt")) == ([0, 1], [7])


@in_memory
@pytest.mark.parametrize("empty", [group, chain])
def test_a_chain_or_workflow_may_have_several_empty_flows(local, empty):
    in_chain = chain(empty([]), echo.si(1), empty([]), echo.si(2)).delay()
    in_workflow = start(lambda: len([empty([]).delay().get() for _ in range(2)]))
    local.drain()
    assert (in_chain.result, in_workflow.result) == (2, 2)
