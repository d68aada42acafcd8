"""A worker records how a body has ended, whatever goes wrong in the recording."""

import gc
import weakref

import pytest
from celery import signals

from celery_idem import StoreUnavailable
from celery_idem.machine import attempts

from ..support import ledger
from ..support.faults import intercepted
from ..support.tasks import broken, echo

pytestmark = pytest.mark.stores("memory", "redis", "postgres")


def test_a_success_whose_reply_is_lost_is_reported_as_a_success(local):
    lost, reported = [], []

    def lose_reply(real, change):
        reply = real(change)
        if ledger.values("echo") and not lost:
            lost.append(change)
            raise StoreUnavailable("The reply was lost")
        return reply

    def report(result, **_):
        reported.append(result)

    job = echo.delay(7)
    signals.task_success.connect(report)
    try:
        with intercepted(local.engine.store, "commit", lose_reply):
            local.drain()
    finally:
        signals.task_success.disconnect(report)
    assert (len(lost), job.result, ledger.values("echo"), reported) == (1, 7, [7], [7])


@pytest.mark.stores("memory")
def test_an_error_in_recording_a_success_is_not_taken_for_the_bodys(local, monkeypatch):
    job, finish, errors = echo.delay("once"), attempts.finish, [KeyError()]

    def spoilt(*args):
        if errors:
            raise errors.pop()
        return finish(*args)

    monkeypatch.setattr(attempts, "finish", spoilt)
    local.drain()
    assert (job.state, ledger.values("echo"), errors) == ("SUCCESS", ["once"], [])


@pytest.mark.stores("memory")
def test_celerys_report_of_a_failure_is_freed_without_a_collection(local):
    reports = []

    def note(einfo, **_):
        reports.append(weakref.ref(einfo))

    signals.task_failure.connect(note)
    broken.delay("x")
    gc.disable()
    try:
        local.drain()
        assert [report() for report in reports] == [None]
    finally:
        gc.enable()
