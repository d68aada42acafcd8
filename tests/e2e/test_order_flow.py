"""The main job, on real prefork workers: charge, reserve, then three things side by side."""

import os
import signal
import time
from collections import Counter

import pytest

from celery_idem import chain, group, idempotent_task

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import QUICK, blocked, echo, nap


def order_step(name, failures=0):
    def body(order_id: int):
        if ledger.note(f"try {name}", order_id) <= failures:
            raise ConnectionError(name)
        ledger.note(name, order_id)

    return idempotent_task(name=f"shop.{name}", retry=QUICK)(body)


charge, reserve, confirm = order_step("charge"), order_step("reserve", 1), order_step("confirm")
track, audit = order_step("track_order", 2), order_step("audit")
QUEUES = {"charge": "critical", "reserve": "critical", "confirm": "celery", "track_order": "low", "audit": "low"}


@pytest.mark.stores("redis", "postgres", "mariadb", "sqlite")
def test_100_orders_sent_three_times_run_each_step_once_in_order_on_its_queue(site):
    routes = {"shop.charge": {"queue": "critical"}, "shop.reserve": {"queue": "critical"}}
    routes |= {"shop.track_*": {"queue": "low"}, "shop.audit": {"queue": "low"}}
    site.configure({"tasks": routes, "lease": 10}, imports=[__name__])
    workers = [site.worker(queues=queues, wait=False) for queues in ("critical", "celery,low")]
    for worker in workers:
        site.await_ready(worker)
    jobs = [
        chain(charge.si(n), reserve.si(n), group(confirm.si(n), track.si(n), audit.si(n))).delay()
        for _ in range(3)
        for n in range(100)
    ]
    assert [job.get(90) for job in jobs] == [[None] * 3] * 300
    assert sum(job.duplicate for job in jobs) == 200
    entries = [entry for entry in ledger.read() if entry.what in QUEUES]
    assert Counter((entry.what, entry.value) for entry in entries) == {(s, n): 1 for s in QUEUES for n in range(100)}
    assert all(entry.queue == QUEUES[entry.what] for entry in entries)
    pids = {queue: {entry.pid for entry in entries if entry.queue == queue} for queue in ("critical", "low")}
    assert not pids["critical"] & pids["low"]
    for n in range(100):
        tries = [entry.what for entry in ledger.read() if entry.value == n]
        assert tries[:5] == ["try charge", "charge", "try reserve", "try reserve", "reserve"]


def test_another_worker_resumes_a_chain_after_kill_9_of_a_whole_worker(site):
    first = site.worker()
    job = chain(echo.si("charged"), blocked.si("go"), echo.si("shipped")).delay()
    until(lambda: ledger.read("blocked"))
    site.worker()
    first.kill()
    killed = time.time()
    ledger.set_flag("go")
    assert job.get(30) == "shipped"
    before, after = ledger.read("blocked")
    assert after.time - killed < site.engine.settings.lease + 3
    assert (before.key, before.attempt, after.attempt) == (after.key, 1, 2)
    assert ledger.values("echo") == ["charged", "shipped"]


def test_a_killed_child_is_noticed_long_before_its_lease_ends(site):
    site.configure({"lease": 60})
    site.worker()
    job = blocked.delay("go")
    os.kill(until(lambda: ledger.read("blocked"))[0].pid, signal.SIGKILL)
    killed = time.time()
    ledger.set_flag("go")
    assert job.get(30) == "go"
    assert ledger.read("blocked")[1].time - killed < 2


def test_a_job_that_runs_for_many_leases_starts_once(site):
    site.worker()
    site.worker()
    assert nap.delay("long", 4.5 * site.engine.settings.lease).get(40) == "long"
    assert len(ledger.read("nap")) == 1


def test_a_lost_message_only_delays_its_job(site):
    job = echo.delay("lost")
    site.engine.waker.flush()
    assert site.app.control.purge() == 1
    site.worker()
    assert job.get(20) == "lost"
    assert len(ledger.read("echo")) == 1
