"""Batches on real workers: members that add, time limits, shutdowns and killed producers."""

import os
import signal
import time
from collections import Counter

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from celery_idem import (
    PER_CALL,
    Batch,
    FlowError,
    IdempotentTask,
    InProgress,
    RetryPolicy,
    current_job,
    get_job,
    idempotent_task,
)

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import blocked, callback


@idempotent_task(key=PER_CALL)
def row(name, n):
    ledger.note(name, n)


@idempotent_task
def parent(name):
    """Adds each child once the batch has nothing else left."""
    batch = current_job().batch
    for n in range(5):
        batch.add(row.si(name, n))
        until(lambda n=n: batch.job.status["succeeded"] == n + 1)
    ledger.note(name, "parent")


@idempotent_task
def branch(path):
    ledger.note("branch", path)
    if len(path) < 4:
        current_job().batch.add(branch.si(path + digit) for digit in "012")


def grow(n):
    current_job().batch.add(row.si("leaf", n))


def hooks(name):
    return {f"on_{hook}": callback.s(f"{name} {hook}") for hook in ("success", "complete", "failure")}


def fired(name):
    return [len(ledger.read(f"{name} {hook}")) for hook in ("success", "complete", "failure")]


def rows(name, count, stall_at=None):
    for n in range(count):
        if n == stall_at:
            until(lambda: ledger.flag("never"), 120)
        yield row.si(name, n)


def fill(name):
    with Batch(**hooks(name)) as batch:
        ledger.note(f"{name} batch", batch.job.id)
        if current_job().attempt == 1:
            batch.add(rows(name, 400))
            ledger.set_flag(f"added {current_job().id}")
            until(lambda: ledger.flag("never"), 120)
        batch.add(rows(name, 1000))


fill_twice = idempotent_task(name="fill_twice", soft_time_limit=100, retry=RetryPolicy(wait=0.1))(fill)
fill_once = idempotent_task(name="fill_once", soft_time_limit=100, retry=RetryPolicy(attempts=1))(fill)


def ends_once(name, count):
    """The batch's callbacks ran once, after all its members had."""
    until(lambda: fired(name)[:2] == [1, 1], 120)
    entries = ledger.read(name)
    assert len(entries) == len({entry.value for entry in entries}) == count
    assert ledger.read(f"{name} complete")[0].time > max(entry.time for entry in entries)
    assert ledger.read(f"{name} success")[0].time > max(entry.time for entry in entries)


def test_callbacks_wait_for_all_that_members_add(site):
    site.configure({"lease": 20}, imports=[__name__])
    site.worker(concurrency=3)
    with Batch(**hooks("child")) as batch:
        batch.add(parent.si("child"))
    ends_once("child", 6)

    # Members add side by side, while the producer is adding and closing.
    with Batch(**hooks("branch")) as batch:
        for root in "abc":
            batch.add(branch.si(root))
    ends_once("branch", 3 * (1 + 3 + 9 + 27))

    def slow_source():
        for n in range(300):
            yield row.si("slow", n)
            if ledger.read("slow"):
                return
            time.sleep(0.05)  # The source's own pace.

    with Batch() as batch:
        batch.add(slow_source())
        assert batch.job.status["total"] < 300
    assert fired("child") == fired("branch") == [1, 1, 0]


def test_a_producer_that_hits_its_soft_time_limit_continues_or_fails_its_batch(site):
    site.configure({"lease": 20}, imports=[__name__])
    site.worker(concurrency=3)
    producers = {"twice": fill_twice.delay("twice"), "once": fill_once.delay("once")}
    for name in producers:
        (began,) = until(lambda name=name: ledger.read(f"{name} batch"))
        until(lambda began=began: ledger.flag(f"added {began.id}"))
        # This is how the pool delivers a soft limit. Waiting for it would race with the adding.
        os.kill(began.pid, signal.SIGUSR1)
    ends_once("twice", 1000)
    assert len(set(ledger.values("twice batch"))) == 1

    abandoned = get_job(ledger.values("once batch")[0])
    with pytest.raises(FlowError, match="left open"):
        abandoned.get(30)
    until(lambda: abandoned.status["succeeded"] == 400 and fired("once")[2])
    assert isinstance(producers["once"].result, SoftTimeLimitExceeded)
    assert (fired("twice"), fired("once")) == ([1, 1, 0], [0, 0, 1])


def test_a_warm_and_a_cold_shutdown_repeat_no_finished_member(site):
    site.configure({"lease": 5}, imports=[__name__])
    with Batch(**hooks("row")) as batch:
        batch.add([*rows("row", 20), blocked.si("warm")])
        first = site.worker()
        until(lambda: ledger.read("blocked"))
        first.send_signal(signal.SIGTERM)
        until(lambda: "Warm shutdown" in first.output())
        ledger.set_flag("warm")
        first.wait(60)
        batch.add([*rows("more", 20), blocked.si("cold")])
    second = site.worker()
    until(lambda: batch.job.status["succeeded"] == 41 and "cold" in ledger.values("blocked"))
    until(lambda: site.messages() == (0, 1))  # A message that starts late could take the job up once more.
    second.send_signal(signal.SIGQUIT)
    second.wait(60)
    assert (batch.job.state, fired("row")) == ("STARTED", [0, 0, 0])

    ledger.set_flag("cold")
    site.worker()
    assert batch.job.get(60)["succeeded"] == 42
    ends_once("row", 20)
    assert Counter(ledger.values("blocked")) == {"warm": 1, "cold": 2}
    assert len(ledger.read("more")) == 20
    assert ledger.read("row success")[0].time > ledger.read("unblocked")[-1].time


def test_a_producer_killed_while_adding_leaves_a_failed_batch_that_can_be_continued(site):
    site.configure({"lease": 4}, imports=[__name__])
    producer = site.python(
        f"from {__name__} import *\nwith Batch('upload', **hooks('row')) as batch: batch.add(rows('row', 600, 550))"
    )
    site.worker()
    batch = Batch("upload", **hooks("row"))
    until(lambda: ledger.read("row"), 60)
    with pytest.raises(InProgress), batch:
        pass
    producer.kill()
    with pytest.raises(FlowError, match="left open"):
        batch.job.get(60)
    until(lambda: (status := batch.job.status)["succeeded"] == status["total"] and fired("row")[2], 60)
    assert fired("row") == [0, 0, 1]
    with batch:
        batch.add(rows("row", 600))
    ends_once("row", 600)


@pytest.mark.stores("postgres")
def test_atomic_members_add_side_by_side(site):
    site.configure({"lease": 20}, imports=[__name__])
    code = (
        f"from {__name__} import *\n"
        "app.task(base=IdempotentTask, name='atomic', shared=False, atomic=True, retry=RetryPolicy(attempts=1))(grow)\n"
        "app.worker_main(['worker', '--concurrency=3', '--without-mingle', '--without-gossip'])"
    )
    site.await_ready(site.python(code))
    task = site.app.task(base=IdempotentTask, name="atomic", shared=False, atomic=True)(grow)
    with Batch(**hooks("leaf")) as batch:
        batch.add(task.si(n) for n in range(30))
    assert batch.job.get(60)["total"] == 60
    ends_once("leaf", 30)
