"""The time and memory of `idem migrate`: `python -m benchmarks.migrate [--jobs 1000000] [--store postgres]`.

The release of format 1 fills the store: 70% of the jobs have succeeded, 20% wait, and 10% wait in one batch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress

from celery import Celery

from celery_idem import Batch, find_jobs, idempotent_task

app = Celery("benchmarks", broker="memory://")
app.conf.idem = json.loads(os.environ.get("BENCH", "{}")).get("idem")


@idempotent_task(name="benchmarks.charge")
def charge(order_id):
    return order_id


def fill(count):
    """Runs on the old release, with its private names."""
    from celery_idem.engine import Engine
    from celery_idem.orders import always_new

    from celery_idem.machine import jobs, runs

    def succeed(tx):
        for order in orders:
            job = jobs.submit(tx, order)[0]
            runs.note_attempt(tx, job, None, 1000, "celery@worker")
            jobs.succeed(tx, job, '"ch_3MmlLrLkdIwHu7ix"')

    engine, tenth = Engine.of(app), count // 10
    for first in range(0, 7 * tenth, 500):
        numbers = range(first, min(first + 500, 7 * tenth))
        orders = [engine.plans[charge.name].order([number], {}, {}, always_new) for number in numbers]
        engine.transact(succeed)
    charge.delay_many([number] for number in range(7 * tenth, 9 * tenth))
    with Batch("import", app=app) as batch:
        batch.add(charge.si(number) for number in range(9 * tenth, count))


def check(count):
    assert find_jobs(task=charge.name).count() == count
    assert charge.delay(0).duplicate and charge.delay(count - 1).duplicate


def measure(store, count):
    from tests.chaos.services import Redis
    from tests.ops.migration import release

    from .rig import own_database
    from .scale import peak_megabytes

    with ExitStack() as stack:
        folder = release.unpack(stack.enter_context(tempfile.TemporaryDirectory()))
        env = {**os.environ, "PYTHONPATH": str(release.ROOT), "CELERY_SKIP_CHECKS": "1"}
        if store == "redis":
            env["BENCH"] = json.dumps({"idem": {"store": stack.enter_context(Redis()).url}})
        else:
            database = stack.enter_context(own_database(store, f"idem_migrate_{os.getpid()}"))
            env["BENCH"] = json.dumps({"idem": {"store": "django"}, "system": "idem", "database": database})
            env["DJANGO_SETTINGS_MODULE"] = "benchmarks.rig.settings"

        def python(*args, cwd=release.ROOT):
            """Returns the process's peak memory, in megabytes."""
            process = subprocess.Popen([sys.executable, *args], cwd=cwd, env=env, stdout=subprocess.DEVNULL)
            peak = 0
            while process.poll() is None:
                with suppress(TypeError):  # It has just ended.
                    peak = peak_megabytes([process])
                time.sleep(0.05)
            assert process.returncode == 0, args
            return peak

        def call(function, **options):
            set_up = "import django; django.setup(); " * (store != "redis")
            python("-c", f"{set_up}from benchmarks.migrate import *; {function}({count})", **options)

        for cwd in (folder, release.ROOT) * (store != "redis"):
            python("-m", "django", "migrate", "--skip-checks", cwd=cwd)
        call("fill", cwd=folder)
        began = time.monotonic()
        peak = python("-m", "celery", "-A", "benchmarks.migrate", "idem", "migrate", "--json")
        took = time.monotonic() - began
        call("check")
    print(f"{store}: {count:,} jobs in {took:.0f} s, with at most {peak:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--store", choices=["redis", "postgres", "mariadb"], default="redis")
    options = parser.parse_args()
    measure(options.store, options.jobs)
