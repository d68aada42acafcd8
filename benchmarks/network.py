"""Many slots, with the store and the broker a network away: `python -m benchmarks.network [--slots 100] ...`.

A gevent worker takes on a backlog of jobs that wait for I/O. Its rate includes the time that it takes to fill its
slots. Its round trips are counted in the second half, when its connections are open.
"""

import argparse
import signal
from itertools import product
from time import monotonic, sleep

from .rig import Rig

STORES = {"redis": "Redis", "postgres": "PostgreSQL"}
LIMITS = {"none": "job", "loose": "loose", "tight": "tight"}  # The tasks of rig/systems.py.
HEADS = {"none": "no limit", "loose": "a limit that never binds", "tight": "a limit of half the slots"}


def measure(rig, task, most, options):
    """Jobs a second, and the round trips for each to the store and to the broker. `most` is a bound on the rate."""
    count = round(most * options.seconds) + 3 * rig.setup["slots"]
    rig.signal(signal.SIGSTOP, rig.workers)
    rig.ask("backlog", count, task, options.body)
    rig.signal(signal.SIGCONT, rig.workers)
    began = monotonic()
    sleep(options.seconds / 2 + options.body / 2)  # Slots that began together also end together: count between ends.
    early, before = rig.ask("ran", count), {name: delay.trips for name, delay in rig.delays.items()}
    sleep(options.seconds / 2)
    ran, took = rig.ask("ran", count), monotonic() - began - options.body / 2
    trips = [(rig.delays[name].trips - before[name]) / max(1, ran - early) for name in ("store", "broker")]
    if rig.system == "idem":
        rig.ask("abandon", task, options.body)
    return ran / took, *trips


def shown(figures, base=None):
    rate, store, broker = figures
    return f"{rate:,.0f}{f' ({rate / base:.0%})' if base else ''}; {store:.1f} + {broker:.1f}"


def rates(options):
    print(f"Jobs of {options.body * 1000:.0f} ms a second; round trips for each, to the store + to the broker.")
    print("Without a limit the percentage is of plain Celery's rate. With one it is of the rate without, or of what")
    print("the limit allows if that is less.\n")
    print("| store | delay | slots | plain Celery |", " | ".join(HEADS[limit] for limit in options.limits), "|")
    print("|---" * (4 + len(options.limits)) + "|")
    peers = {}
    for store, delay, slots in product(options.stores, options.delays, options.slots):
        setup, ideal = {"pool": "gevent", "slots": slots, "delay": delay}, slots / options.body
        if options.peer != "none" and (delay, slots) not in peers:
            # Its results go to Redis in every row: with PostgreSQL each slot would need a connection.
            with Rig(options.peer, "redis", **setup) as rig:
                peers[delay, slots] = measure(rig, "job", min(ideal, 1000 / delay), options)
        peer, found = peers.get((delay, slots)), {}
        with Rig("idem", store, **setup) as rig:
            for limit in options.limits:
                found[limit] = measure(rig, LIMITS[limit], ideal / (2 if limit == "tight" else 1), options)
        free = found.get("none", [ideal])[0]
        bases = {"none": peer and peer[0], "loose": free, "tight": min(free, slots // 2 / options.body)}
        cells = [shown(peer) if peer else "", *(shown(found[limit], bases[limit]) for limit in options.limits)]
        print(f"| {STORES[store]} | {delay:g} ms | {slots} |", " | ".join(cells), "|", flush=True)


def fairness(options):
    slots, delay = 4, options.delays[0]
    print(f"\nOne queue for jobs and plain tasks, on {slots} processes that are {delay:g} ms away.\n")
    heads = "median wait on a busy queue: job, plain task", "a plain task behind 100,000 jobs", "jobs' share of both"
    print("| store |", " | ".join(heads), "|\n|---|---|---|---|")
    for store in options.stores:
        with Rig("idem", store, slots=slots, delay=delay) as rig:
            job, plain = rig.ask("busy_queue", slots, 5)
            behind, share = rig.ask("plain_behind", 100_000), rig.ask("share", slots, 4)
        waits = f"{job:.2f} s, {plain:.2f} s ({job / plain:.2f}x)"
        print(f"| {STORES[store]} | {waits} | {behind * 1000:.0f} ms | {share:.0%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES))
    parser.add_argument("--delays", nargs="+", type=float, default=[1, 5], help="milliseconds for each round trip")
    parser.add_argument("--slots", nargs="+", type=int, default=[10, 100, 500])
    parser.add_argument("--limits", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--peer", choices=("results", "bare", "none"), default="results", help="which plain Celery")
    parser.add_argument("--body", type=float, default=1, help="seconds that a job takes")
    parser.add_argument("--seconds", type=float, default=4, help="for each figure")
    parser.add_argument("--only", choices=("rates", "fairness"))
    options = parser.parse_args()
    for table in (rates, fairness):
        if options.only in (None, table.__name__):
            table(options)


if __name__ == "__main__":
    main()
