"""How much of a rate a backlog gets on two workers: python -m benchmarks.rate_limit [--rate 20] [--seconds 10]"""

import argparse
import os
import tempfile
import time
from bisect import bisect_left
from contextlib import closing, redirect_stdout
from pathlib import Path

from celery_idem import Limit, idempotent_task
from tests.support import ledger

NAME = "benchmarks.rate_limit"


@idempotent_task(name=f"{NAME}.call")
def call(n):
    ledger.write("start", n)


def measure(site, rate, seconds):
    site.configure({"lease": 30, "tasks": {call.name: {"limit": Limit(rate=f"{rate}/s")}}}, imports=[NAME])
    for worker in [site.worker(wait=False) for _ in range(2)]:
        site.await_ready(worker)
    count = rate * seconds
    call.delay_many((n,) for n in range(count))
    began = time.time()
    call.delay_many((n,) for n in range(count, count + 2000))
    sending = time.time() - began
    time.sleep(seconds + 1)
    starts = sorted(entry.time for entry in ledger.read("start") if entry.time > began + sending + 1)
    share = (len(starts) - 1) / (starts[-1] - starts[0]) / rate
    most = max(bisect_left(starts, start + 1) - n for n, start in enumerate(starts))
    return f"{share:.0%} of {rate}/s, at most {most} in a second; 2,000 more were sent in {sending:.1f} s"


def main():
    from tests import conftest  # It sets Django up, which a worker that imports this module has done itself.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=20)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--stores", nargs="+", default=["redis", "postgres"], choices=["redis", *conftest.SQL])
    options = parser.parse_args()
    try:
        for store in options.stores:
            alias = "sqlite" if store == "redis" else store
            conftest.migrate(alias)
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
                os.environ["IDEM_TEST_FOLDER"] = folder
                with closing(conftest.Site(store, alias, Path(folder))) as site:
                    result = measure(site, options.rate, options.seconds)
            print(f"{store}: {result} (load {os.getloadavg()[0]:.1f})")
    finally:
        conftest.pytest_unconfigure()


if __name__ == "__main__":
    main()
