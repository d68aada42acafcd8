"""Limits across two real workers."""

import os
import signal
import time

from celery_idem import Limit, chain, current_job, idempotent_task

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import blocked, echo

LEASE = 60


@idempotent_task(limit=Limit(concurrency=2))
def narrow(n):
    ledger.note("in", n)
    until(lambda: ledger.flag("pass"), 120)
    time.sleep(0.01)  # Long enough for an overlap to show.
    ledger.note("out", n)


@idempotent_task(limit=Limit(rate="20/s"))
def paced(n):
    ledger.write("paced", n, claimed=current_job().snapshot.due / 1e6 - LEASE)


def two_workers(site):
    workers = [site.worker(wait=False) for _ in range(2)]
    for worker in workers:
        site.await_ready(worker)
    return workers


def inside():
    """The processes that are in the body, and the most that have ever been."""
    pids, most = set(), 0
    for entry in ledger.read():
        if entry.what == "in":
            pids.add(entry.pid)
        elif entry.what in ("out", "killed"):
            pids.discard(entry.value if entry.what == "killed" else entry.pid)
        most = max(most, len(pids))
    return pids, most


def test_concurrency_is_reached_and_never_exceeded_through_kills(site):
    site.configure({"lease": 5}, imports=[__name__])
    workers = two_workers(site)
    jobs = [narrow.delay(n) for n in range(40)]

    def both_places_taken():
        return until(lambda: len(pids := inside()[0]) >= 2 and pids)

    child = min(both_places_taken())
    assert echo.delay("held jobs take no slot").get(30)
    ledger.write("killed", child)
    os.kill(child, signal.SIGKILL)

    pids = both_places_taken()
    victim = next(worker for worker in workers if worker.pid == os.getpgid(min(pids)))
    for pid in pids:
        if os.getpgid(pid) == victim.pid:
            ledger.write("killed", pid)
    victim.kill()
    site.worker()
    both_places_taken()

    ledger.set_flag("pass")
    for job in jobs:
        job.get(60)
    assert inside() == (set(), 2)
    assert sorted(ledger.values("out")) == list(range(40))


def test_no_second_holds_more_than_the_rate_and_a_pause_holds_on_all_workers(site):
    site.configure({"lease": LEASE}, imports=[__name__])
    two_workers(site)
    paced.delay_many((n,) for n in range(70))
    until(lambda: len(ledger.read("paced")) == 70, 60)
    # A job passes its gate between its claim and its body. A busy machine can stall it on either side.
    starts = ledger.read("paced")
    for first in starts:
        assert sum(first.claimed <= other.claimed and other.time < first.claimed + 1 for other in starts) <= 20

    blocked.pause()
    flow = chain(echo.si("before"), blocked.si("paused")).delay()
    ledger.set_flag("paused")
    until(lambda: len(list(flow.members())) == 2)
    assert echo.delay("after").get(30)
    assert not ledger.read("blocked")
    blocked.resume()
    assert flow.get(30) == "paused"


def test_a_restarted_worker_applies_a_new_limit_to_the_jobs_that_wait(site):
    site.configure({"lease": 20, "tasks": {echo.name: {"limit": Limit(rate="1/d")}}})
    jobs = [echo.delay(n) for n in range(4)]
    old = site.worker(pool="solo")
    jobs[0].get(30)
    old.kill()
    assert ledger.values("echo") == [0]
    site.configure({"tasks": {echo.name: {"limit": Limit(rate="100/s")}}})
    site.worker(pool="solo")
    assert [job.get(30) for job in jobs] == [0, 1, 2, 3]
