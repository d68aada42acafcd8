"""What a checkpoint costs its job: python -m benchmarks.checkpoint [--store redis://127.0.0.1:6379/9]"""

import argparse
import time
import uuid

from celery import Celery

from celery_idem import current_job, get_job, idempotent_task


def cost(calls, checkpoint):
    """Microseconds of this thread's CPU time, and of the clock's, for each call."""
    cpu, wall = time.thread_time(), time.perf_counter()
    for number in range(calls):
        checkpoint(number)
    return [(spent / calls) * 1e6 for spent in (time.thread_time() - cpu, time.perf_counter() - wall)]


@idempotent_task(name="benchmarks.checkpoint.export")
def export():
    job = current_job()
    return job.id, {
        "job.checkpoint(done=, total=)": cost(2_000_000, lambda n: job.checkpoint(done=n, total=2_000_000)),
        "current_job().checkpoint(done=)": cost(1_000_000, lambda n: current_job().checkpoint(done=n)),
        "job.checkpoint(cursor=)": cost(1000, lambda n: job.checkpoint(cursor=n)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default="redis://127.0.0.1:6379/9")
    app = Celery(broker="memory://")
    app.conf.idem = {"store": parser.parse_args().store, "prefix": f"bench-{uuid.uuid4().hex[:12]}"}
    id, costs = export()
    get_job(id).forget()
    for call, (cpu, wall) in costs.items():
        print(f"{call:34}{cpu:8.2f} µs of CPU{wall:10.2f} µs in all")


if __name__ == "__main__":
    main()
