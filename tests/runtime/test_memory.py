"""A failed body's variables are freed when it ends, with no help from the garbage collector."""

import gc
import sys
import weakref

import pytest

from celery_idem import RetryPolicy, Snooze, idempotent_task

alive = weakref.WeakSet()


class Large:
    def __init__(self):
        alive.add(self)


def fail():
    large = Large()  # noqa: F841
    raise ConnectionError


def caught():
    try:
        fail()
    except ConnectionError as error:
        return error


def end(task, how):
    large = Large()  # noqa: F841
    if how == "retried":
        fail()
    if how == "self.retry":
        raise task.retry(exc=caught())
    if how == "group" and sys.version_info >= (3, 11):
        raise ExceptionGroup("several", [caught()])  # noqa: F821
    raise (Snooze(60) if how == "snoozed" else ValueError()) from caught()


@idempotent_task(bind=True, retry=RetryPolicy(on=ConnectionError))
def plain(self, how):
    end(self, how)


@idempotent_task(bind=True, retry=RetryPolicy(on=ConnectionError))
async def coroutine(self, how):
    end(self, how)


@pytest.mark.stores("memory")
@pytest.mark.parametrize("task", ["plain", "coroutine"])
@pytest.mark.parametrize("how", ["failed", "retried", "self.retry", "snoozed", "group"])
def test_a_body_that_raises_leaves_nothing_behind(local, task, how):
    alive.clear()
    job = globals()[task].delay(how)
    gc.disable()
    try:
        assert local.drain() == 1
        assert not alive
    finally:
        gc.enable()
    assert job.state == ("FAILURE" if how in ("failed", "group") else "RETRY")
