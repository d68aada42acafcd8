"""What many flows share is stored once, and costs the last of them what it cost the first."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from celery_idem import chain, get_job, group, idempotent_task
from celery_idem.machine import actions
from celery_idem.model.runs import Run
from celery_idem.model.stored import encode

from ..support import ledger
from ..support.faults import DAY, assert_consistent, assert_empties, intercepted
from ..support.tasks import broken, echo
from ..support.workflows import start
from .test_states import begin

local_stores = pytest.mark.stores("memory", "redis", "postgres")
LARGE = 250_000


@idempotent_task(ttl=60)
def load(size):
    return "x" * size


@idempotent_task(key="number")
def use(data, number):
    return len(data)


@idempotent_task
def quiet(number):
    pass


@contextmanager
def traffic(store):
    """Yields a list with the bytes of each request and its reply."""
    sizes = []

    def measured(real, *args):
        reply = real(*args)
        sizes.append(len(encode([args, reply])))
        return reply

    with ExitStack() as stack:
        for method in ("commit", "read", "holders", "tagged"):
            stack.enter_context(intercepted(store, method, measured))
        yield sizes


SHAPES = {
    "one result for many members": lambda n: [chain(load.si(LARGE), group(use.s(i) for i in range(n))).delay()],
    "one step in many chains": lambda n: [chain(load.si(LARGE), use.s(i)).delay() for i in range(n)],
    "one member in many groups": lambda n: [group(load.si(LARGE), quiet.si(i)).delay() for i in range(n)],
}


@local_stores
@pytest.mark.parametrize("shape", SHAPES)
def test_a_large_result_is_written_once_however_many_receive_it(site, local, shape):
    with traffic(local.engine.store) as sizes:
        flows = SHAPES[shape](30)
        local.drain()
    assert sum(size > LARGE for size in sizes) == 1 and max(sizes) < 1.2 * LARGE
    assert flows[-1].get() in ([LARGE] * 30, LARGE, ["x" * LARGE, None])
    assert_empties(site, local)


@local_stores
def test_a_large_result_outlives_its_job_and_its_flow_while_a_step_still_needs_it(site, local):
    flow = chain(load.si(5000), broken.s()).delay()
    local.drain()
    loaded, step = flow.members()
    loaded.forget()
    flow.forget()
    local.advance(100 * DAY)
    local.drain()
    ledger.set_flag("mended")
    step.retry()
    local.drain()
    assert step.get() == "x" * 5000
    assert_empties(site, local)


@pytest.mark.stores("memory")
def test_the_3000th_chain_that_shares_an_unfinished_step_costs_what_the_tenth_did(local):
    costs, flows = [], []
    for number in range(10_000, 13_000):
        with traffic(local.engine.store) as sizes:
            flows.append(chain(echo.si("shared"), quiet.si(number)).delay())
        costs.append((len(sizes), sum(sizes)))
    assert costs[-1][0] == costs[9][0] and costs[-1][1] < 1.05 * costs[9][1]
    quiet.pause()
    with traffic(local.engine.store) as sizes:
        assert local.drain() == 1
    assert max(sizes) < 300_000
    assert {flow.status["succeeded"] for flow in flows} == {1}


@local_stores
def test_every_flow_that_shares_a_step_hears_it_fail_and_goes_on_when_it_is_retried(site, local, monkeypatch):
    monkeypatch.setattr("celery_idem.machine.interests.PAGE", 3)
    flows = [(chain, group)[n % 2](broken.si("shared"), quiet.si(n)).delay() for n in range(14)]
    flows.pop().revoke()
    local.drain()
    assert {flow.state for flow in flows} == {"FAILURE"}
    ledger.set_flag("mended")
    broken.delay("shared")
    assert {flow.state for flow in flows} == {"STARTED"}
    assert_consistent(local.engine.store)
    local.drain()
    assert ({flow.state for flow in flows}, len(ledger.read("broken"))) == ({"SUCCESS"}, 2)
    assert_empties(site, local)


def test_on_a_worker_a_result_of_megabytes_reaches_a_large_group(site):
    site.configure({"lease": 30}, imports=[__name__])
    site.worker(concurrency=1)
    assert chain(load.si(2_500_000), group(use.s(i) for i in range(40))).delay().get(120) == [2_500_000] * 40


def retry_and_die(local, monkeypatch, job):
    """The process that retries the job dies before it has told the flows whose interests are in parts."""
    with monkeypatch.context() as patch:
        patch.setattr(local.engine, "run_due", lambda ids: None)
        local.engine.transact(lambda tx: actions.retry(tx, tx.get(job.id, Run)))


@pytest.mark.stores("memory")
def test_a_group_does_not_fail_on_a_member_that_has_been_retried_before_it_was_told(local, monkeypatch):
    monkeypatch.setattr("celery_idem.machine.interests.INLINE", 0)
    job = group(broken.si("shared"), quiet.si(1)).delay()
    end = begin(local, get_job(quiet.si(1)))
    local.drain()
    retry_and_die(local, monkeypatch, get_job(broken.si("shared")))
    end()
    assert job.state == "STARTED"
    ledger.set_flag("mended")
    local.drain()
    assert job.state == "SUCCESS"


@pytest.mark.stores("memory")
def test_a_workflow_does_not_handle_the_error_of_a_step_that_was_retried_before_it_was_told(local, monkeypatch):
    def order():
        try:
            return broken("ship")
        except ValueError:
            with ThreadPoolExecutor(1) as operator:
                operator.submit(lambda: retry_and_die(local, monkeypatch, get_job(broken.si("ship")))).result()
            ledger.set_flag("mended")
            return echo("refund")

    monkeypatch.setattr("celery_idem.machine.interests.INLINE", 0)
    job = start(order)
    local.drain()
    assert (job.get(), ledger.values("echo")) == ("ship", [])
