"""The corners of leases and sweeping that a chaos run meets too rarely to rely on."""

import threading
from functools import partial

import pytest
from celery.signals import task_prerun

from celery_idem import Batch
from celery_idem.errors import StoreBusy
from celery_idem.machine import upkeep
from celery_idem.model.keys import nonce
from celery_idem.model.rows import SECOND, Phase
from celery_idem.runtime import sweeper
from celery_idem.runtime.leases import Leases
from celery_idem.runtime.slices import claim
from celery_idem.runtime.sweeper import Sweeper

from ..support import ledger
from ..support.faults import intercepted
from ..support.tasks import echo

pytestmark = pytest.mark.stores("redis", "postgres")


def test_a_run_that_stalled_after_its_claim_does_not_begin_once_the_job_has_succeeded(local):
    def stall(**_):
        task_prerun.disconnect(stall)
        local.advance(31)
        local.drain()

    job = echo.delay(1)
    task_prerun.connect(stall)
    local.drain()
    assert (job.result, ledger.values("echo")) == (1, [1])


@pytest.mark.stores("memory")
def test_leases_are_renewed_although_their_thread_once_could_not_be_started(local):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    leases, renewed = Leases(local.engine.store, local.engine.clock, 0.1, lambda: None), []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", refuse)
        leases.hold()
    with intercepted(local.engine.store, "renew", lambda _, tokens, until: renewed.extend(tokens)):
        lease = leases.hold()
        ledger.until(lambda: lease.token in renewed, 10)
    leases.stop()


def test_only_a_sweeper_takes_a_lease_back_as_it_alone_knows_of_outages(local):
    with Batch("open") as batch:
        batch.add(echo.si(1))
        local.advance(31)
        local.engine.run_due([batch.job.id])  # As the worker does that ends the batch's last open member.
        assert local.engine.read(batch.job.id).phase is Phase.RUNNING


def test_a_lease_that_lapsed_while_nobody_swept_is_taken_back_a_whole_lease_later(local):
    one, lane = Sweeper(local.engine), echo.delay(1).snapshot.lane
    job = local.engine.transact(partial(claim, lane=lane, token=nonce())).claimed
    phases = []
    for seconds in (0, 100, 10, 10, 8, 3):  # The lease is 30 seconds, and the store is away for the 100.
        local.advance(seconds)
        one.work()
        phases.append(local.engine.read(job.id).phase)
    one.stop()
    assert phases == [Phase.RUNNING] * 5 + [Phase.READY]


def test_sweeping_goes_on_when_the_stores_clock_is_set_back(local):
    one = Sweeper(local.engine)
    local.advance(3600)
    one.work()
    local.engine.clock.ahead -= 3600 * SECOND
    job = echo.apply_async([1], countdown=5)
    local.advance(5)
    one.work()
    one.stop()
    assert local.engine.read(job.id).phase is Phase.READY


def test_an_outbox_that_hangs_does_not_stop_the_sweeper(local, monkeypatch):
    entered, answers = threading.Event(), threading.Event()
    monkeypatch.setattr(local.engine.transactions, "deliver_outbox", lambda: entered.set() or not answers.wait(60))
    one = Sweeper(local.engine)
    one.start()
    assert entered.wait(30)
    job = echo.apply_async([1], countdown=5)
    local.advance(5)
    ledger.until(lambda: local.engine.read(job.id).phase is Phase.READY)
    one.stop()
    answers.set()


def test_a_page_of_locked_jobs_does_not_hide_those_behind_it(local, monkeypatch):
    *locked, last = [echo.apply_async([number], countdown=5 + number) for number in range(4)]

    def run_due(tx, id, *args, real=upkeep.run_due, **kwargs):
        if id in locked:
            raise StoreBusy
        real(tx, id, *args, **kwargs)

    monkeypatch.setattr(sweeper, "PAGE", 2)
    monkeypatch.setattr(upkeep, "run_due", run_due)
    local.advance(10)
    assert local.drain() == 1
    assert last.result == 3
