"""A long export on real workers: it is watched, cancelled, deployed over and killed."""

import asyncio
import os
import signal
import time

import pytest

from celery_idem import RetryPolicy, current_job, idempotent_task

from ..support import ledger
from ..support.ledger import until

ONCE = RetryPolicy(attempts=1)


@idempotent_task(retry=ONCE)
def export():
    """Exports rows until the flag `enough` is set."""
    job = current_job()
    row = job.cursor or 0
    try:
        while not ledger.flag("enough"):
            ledger.note("row", row)
            row += 1
            job.checkpoint(row, done=row)
            time.sleep(0.02)
    except Exception:
        ledger.note("saw an error")
        raise
    return row


@idempotent_task(bind=True, retry=ONCE)
async def count(self):
    """Gives its news in a burst, and then only asks whether to go on."""
    for done in range(1, 1001):
        current_job().checkpoint(done=done, total=2000)
        self.update_state(meta={"done": done})
    while True:
        current_job().checkpoint()
        await asyncio.sleep(0.01)


def exports_more(worker):
    rows = len(ledger.read("row"))
    until(lambda: len(ledger.read("row")) > rows + 2, 60, worker.output())


def test_progress_shows_while_a_job_runs_and_a_revocation_stops_it(site):
    site.configure({"lease": 30}, imports=[__name__])
    site.worker()
    job = count.delay()
    until(lambda: (job.progress, job.info) == ({"done": 1000, "total": 2000}, {"done": 1000}))
    job.revoke()
    until(lambda: job.state == "REVOKED")


def test_an_export_goes_on_after_each_warm_shutdown_with_no_row_repeated(site):
    site.configure({"lease": 30}, imports=[__name__])
    job = export.delay()
    deploys = {"redis": [("prefork", True), ("solo", False)], "postgres": [("prefork", False), ("threads", False)]}
    for pool, by_command in deploys[site.store]:
        worker = site.worker(pool=pool, concurrency=1)
        exports_more(worker)
        site.app.control.shutdown() if by_command else worker.send_signal(signal.SIGTERM)
        assert (worker.wait(40), job.state) == (0, "PENDING"), pool
    rows = ledger.read("row")
    assert ([row.value for row in rows], {row.attempt for row in rows}) == ([*range(len(rows))], {1})
    assert (job.progress["done"], ledger.read("saw an error")) == (len(rows), [])


@pytest.mark.stores("redis")
def test_an_export_hands_itself_back_during_a_soft_shutdown(site):
    site.configure({"lease": 30}, imports=[__name__], worker_soft_shutdown_timeout=60)
    job, worker = export.delay(), site.worker(concurrency=1)
    exports_more(worker)
    worker.send_signal(signal.SIGQUIT)
    until(lambda: job.state == "PENDING", 20)
    assert (job.snapshot.history, job.progress["done"]) == ((), len(ledger.read("row")))


def test_an_export_outlasts_more_kills_than_a_job_may_have_crashes(site):
    site.configure(imports=[__name__])
    worker, job = site.worker(concurrency=1), export.delay()
    for _ in range(4):
        exports_more(worker)
        until(lambda: job.state == "STARTED")
        os.kill(child := ledger.read("row")[-1].pid, signal.SIGKILL)
        until(lambda child=child: ledger.read("row")[-1].pid != child, 60)
    exports_more(worker)
    worker.kill()
    exports_more(site.worker(concurrency=1))
    ledger.set_flag("enough")
    total, rows = job.get(60), ledger.values("row")
    assert (sorted(set(rows)), rows) == ([*range(total)], sorted(rows))
    assert len(rows) <= total + 5  # A kill repeats at most the row after the cursor.
