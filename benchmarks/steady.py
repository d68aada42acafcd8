"""Shows that a worker's memory and connections stay flat, and what a store still holds once all is pruned.

Run it from the repository's root: python -m benchmarks.steady [--jobs N] [--store redis|postgres]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import django
import psutil
from celery import Celery
from django.conf import settings
from django.core.management import call_command

from celery_idem import Batch, IdempotentTask, RetryPolicy, chain, current_job, find_jobs, group
from celery_idem.harness import Harness
from celery_idem.machine import lifecycle
from celery_idem.runtime.engine import Engine
from tests.chaos.services import HOST, Postgres, Redis

ROUND = 1000  # Jobs in one mix.
SAMPLES = 10
TTL = 2

app = Celery("steady")
task = app.task(base=IdempotentTask, ttl=TTL, retry=RetryPolicy(attempts=2, wait=0.01))
lifecycle.READABLE = TTL  # A result is otherwise kept for ten minutes, whatever its ttl.


@task
def work(*values):
    if values[0] == "fail" or (values[0] == "flaky" and current_job().attempt == 1):
        raise ValueError(values[1])
    return values[-1]


def configure(store, store_port, broker_url):
    if store == "postgres":
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres"}
        database.update(HOST=HOST, PORT=store_port)
        settings.configure(INSTALLED_APPS=["celery_idem.django"], DATABASES={"default": database})
        django.setup()
    url = "django" if store == "postgres" else f"redis://{HOST}:{store_port}"
    app.conf.update(broker_url=broker_url, idem={"store": url, "keep_failed": TTL, "keep_history": TTL})


def send_mix(n):
    """1,000 jobs: single ones, retries, failures, values too large for a row, flows and a batch."""
    work.delay_many((n, i) for i in range(800))
    work.delay_many((kind, f"{n} {i}") for kind in ("fail", "flaky") for i in range(5))
    work.delay_many((n, i, "x" * 5000) for i in range(10))
    for i in range(20):
        chain(work.si("a", n, i), group(work.si("b", n, i), work.si("c", n, i)), work.si("d", n, i)).delay()
    with Batch(n + 1, on_success=work.s(n), app=app) as batch:
        batch.add(work.si("member", n, i) for i in range(99))


def backlog():
    return sum(find_jobs(state=state, app=app).count() for state in ("PENDING", "STARTED", "RETRY"))


def remainder(server):
    if isinstance(server, Redis):
        return {"keys": server.client.dbsize()}
    with server.connect() as connection:
        count = "SELECT COUNT(*) FROM celery_idem_{}".format
        return {
            table: connection.execute(count(table)).fetchone()[0]
            for table in ("jobs", "parts", "wakeups", "outbox_entries")
        }


def report(done, began, worker, ports):
    parent = psutil.Process(worker.pid)
    family = [parent, *parent.children()]
    memory = [process.memory_info().rss / 2**20 for process in family]
    peers = [each.raddr.port for process in family for each in process.net_connections() if each.raddr]
    cells = [f"{done:,}", f"{time.monotonic() - began:.0f}", f"{memory[0]:.1f}", f"{max(memory[1:]):.1f}"]
    cells += [*map(peers.count, ports), sum(process.num_threads() for process in family)]
    print("|", " | ".join(map(str, [*cells, sum(process.num_fds() for process in family)])), "|", flush=True)


def measure(store, total):
    with ExitStack() as stack:
        server, broker = (
            stack.enter_context(Postgres() if store == "postgres" else Redis()),
            stack.enter_context(Redis()),
        )
        configure(store, server.port, broker.url)
        if store == "postgres":
            call_command("migrate", verbosity=0)
        log = stack.enter_context(tempfile.TemporaryFile())
        command = [sys.executable, "-m", __spec__.name, "--worker", json.dumps([store, server.port, broker.url])]
        worker = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        stack.callback(worker.terminate)

        print(f"\n{store}: one prefork worker with two children\n")
        print("| jobs | seconds | parent MiB | largest child MiB | to the store | to the broker | threads | files |")
        print("|---:" * 8 + "|")
        began, rounds = time.monotonic(), max(1, total // ROUND)
        for n in range(1, rounds + 1):
            send_mix(n)
            sampled = n == rounds or n % max(1, rounds // SAMPLES) == 0
            while backlog() > (0 if sampled else ROUND):
                assert worker.poll() is None, log.seek(0) or log.read().decode()
                time.sleep(0.1)
            if sampled:
                report(n * ROUND, began, worker, (server.port, broker.port))

        # Flows are remembered for seven days.
        worker.terminate()
        worker.wait()
        with Harness(app, Engine.of(app).store) as harness:
            harness.advance(8 * 86400)
            harness.drain()
        Engine.of(app).waker.stop()
        print(f"\nAfter pruning: {find_jobs(app=app).count()} jobs; the store holds {remainder(server)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500_000)
    parser.add_argument("--store", choices=("redis", "postgres"), help="both, unless given")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["C_FORCE_ROOT"] = "1"
    if options.worker:
        configure(*json.loads(options.worker))
        app.worker_main(["worker", "--concurrency=2", "--without-mingle", "--loglevel=ERROR"])
    elif options.store:
        measure(options.store, options.jobs)
    else:
        for store in ("redis", "postgres"):  # Django is configured once in a process.
            subprocess.run(
                [sys.executable, "-m", __spec__.name, f"--jobs={options.jobs}", f"--store={store}"], check=True
            )


if __name__ == "__main__":
    main()
