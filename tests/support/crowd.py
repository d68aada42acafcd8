"""Many threads on one store that is a network away, and a count of their round trips."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Barrier

from django.db import connections

from celery_idem.model.housekeeping import TURN
from celery_idem.model.rows import Index, Phase
from celery_idem.runtime.slices import claim, run_claimed

from .faults import intercepted

REQUESTS = ("commit", "read", "holders", "parts", "tagged", "page", "count", "indexes", "held")


@contextmanager
def counted(store, delay=0.0):
    """Yields a list that gets an entry for each request. The delay is a round trip's, and makes requests overlap."""
    trips = []

    def request(real, *args):
        trips.extend([real] * (args != ([TURN],)))  # The clock reads that row every few seconds.
        time.sleep(delay / 2)
        reply = real(*args)
        time.sleep(delay / 2)
        return reply

    with ExitStack() as stack:
        for name in REQUESTS:
            stack.enter_context(intercepted(store, name, request))
        yield trips


def together(count, work):
    """Run `work(number)` in so many threads at once."""
    start = Barrier(count)

    def run(number):
        start.wait()
        try:
            return work(number)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def lanes(local):
    return [index.lane for index in map(Index.parse, local.engine.store.indexes()) if index.phase is Phase.READY]


def work(local, lane):
    """Be a worker's slot until the lane is empty: record each job and claim the next in one commit."""
    engine = local.engine
    with engine.leases.hold() as token:

        def next_job(tx):
            claim(tx, lane, token)

        job = engine.transact(next_job).claimed
        while job:
            run = run_claimed(engine, job, local._offline.tracer, then=next_job)
            job = (run.done if run else engine.transact(next_job)).claimed
