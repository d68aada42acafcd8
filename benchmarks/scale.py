"""What must hold as things grow: `python -m benchmarks.scale [--only NAME ...] [--shrink 10]`."""

import argparse
import re
import signal
import time
from pathlib import Path
from statistics import median

from .rig import Rig


def peak_megabytes(processes):
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return max(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) / 1024


def large_batch(store, shrink):
    size = (1_000_000 if store == "redis" else 200_000) // shrink
    with Rig("idem", store) as rig:
        small = median(rig.ask("fan_out", 10_000, True) for _ in range(3))
        large = rig.ask("fan_out", size, True)
        yield f"batch of {size:,}", f"{large:,.0f} members/s, one callback", ""
        yield "its cost per member, against 10,000", f"{small / large:.2f}x", "1.3x"
        sender, worker = (peak_megabytes(rig.family(process)) for process in (rig.sender, rig.workers[0]))
        yield "its peak memory: sender, largest worker process", f"{sender:.0f} MB, {worker:.0f} MB", "150 MB"


def parallel(store, shrink):
    with Rig("idem", store, pool="threads", slots=20) as rig:
        rig.ask("single", 2000)
        for when in ("right after short jobs", "again"):
            seconds = 201 / rig.ask("fan_out", 200, True, 0.5)
            yield f"200 members of 0.5 s on 20 threads, {when}", f"{seconds / 5:.2f}x the ideal", "1.15x"


def fairness(store, shrink):
    with Rig("idem", store) as rig:
        rig.signal(signal.SIGSTOP, rig.workers)
        rig.ask("fill_batch", 110_000 // shrink)
        rig.signal(signal.SIGCONT)
        for task, where in (("critical", "on `critical`"), ("other", "of another task on the same queue")):
            slowest = max(rig.ask("latencies", 3, task))
            yield f"a job {where}, with {rig.ask('waiting', 'job'):,} members waiting", f"{slowest:.2f} s", "1 s"


def side_by_side(store, burden):
    """The rate of single calls on a burdened store, against an empty one, in alternating runs."""
    with Rig("idem", store) as empty, Rig("idem", store) as burdened:
        burden(burdened)
        rates = [[rig.ask("single", 4000) for rig in (empty, burdened)] for _ in range(5)]
    return f"{median(rate for _, rate in rates) / median(rate for rate, _ in rates):.0%} of the rate"


def held_back(store, shrink):
    count = 50_000 // shrink
    figure = side_by_side(store, lambda rig: rig.ask("send_in_bulk", count, "limited"))
    yield f"other tasks, with {count:,} jobs held by a limit", figure, "90%"


def full_store(store, shrink):
    finished, scheduled = 1_000_000 // shrink, 100_000 // shrink
    figure = side_by_side(store, lambda rig: (rig.ask("fill_finished", finished), rig.ask("schedule", scheduled)))
    yield f"with {finished:,} finished and {scheduled:,} scheduled jobs", figure, "90%"


def costs(store, shrink):
    with Rig("idem", store) as rig:
        late = [seconds for countdown in (0.5, 1.7) for seconds in rig.ask("latencies", 3, "job", countdown)]
        yield "latest start after a countdown", f"{max(late):.2f} s", "1 s"
        count, seconds, used = 20_000, rig.store_seconds(), rig.redis("memory")["used_memory"]
        rig.ask("single", count)
        each = (rig.store_seconds() - seconds) / count
        yield "the server's CPU time for each job", f"{each * 1e6:.0f} µs", ""
        yield "estimate: jobs that one core of it can serve", f"{round(1 / each, -2):,.0f} a second", ""
        if store == "redis":
            size = (rig.redis("memory")["used_memory"] - used) / count
            yield "memory for each finished job", f"{size:.0f} bytes", "600 bytes"


def idle(store, shrink):
    def calls(rig):
        return rig.redis("commandstats")["cmdstat_evalsha"]["calls"]

    for workers in (1, 50 // shrink) if store == "redis" else ():
        with Rig("idem", store, pool="solo", workers=workers) as rig:
            rig.ask("await_workers", workers)
            before = calls(rig)
            time.sleep(10)
            yield f"idle workers: {workers}", f"{(calls(rig) - before) / 10 / workers:.1f} store calls/s each", "5"


def long_workflow(store, shrink):
    with Rig("idem", store) as rig:
        sizes = 500 // shrink, 5000 // shrink
        short, long = map(
            median, zip(*([rig.ask("long_workflow", size) for size in sizes] for _ in range(3)), strict=True)
        )
        yield f"a workflow of {sizes[1]:,} steps, against {sizes[0]:,}", f"{long:.1f} s, {long / short:.1f}x", "12x"


def sleeping_workflows(store, shrink):
    def cpu():
        workers = sum(sum(process.cpu_times()[:2]) for process in rig.family(rig.workers[0]))
        return workers, rig.store_seconds()

    def idling():
        time.sleep(3)
        before = cpu()
        time.sleep(10)
        return " and ".join(f"{(end - start) * 100:.1f}" for start, end in zip(before, cpu(), strict=True))

    count = 100_000 // shrink
    with Rig("idem", store) as rig:
        empty, used = idling(), rig.ask("stored_bytes")
        rig.ask("fall_asleep", count)
        yield f"each of {count:,} sleeping workflows", f"{(rig.ask('stored_bytes') - used) / count:,.0f} bytes", "2 kB"
        yield "CPU time of an idle worker and of the store, in ms/s", idling(), f"as with none: {empty}"


def main():
    known = {f.__name__: f for f in (large_batch, parallel, fairness, held_back, full_store, costs, idle)}
    known |= {f.__name__: f for f in (long_workflow, sleeping_workflows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=known, default=known)
    parser.add_argument("--stores", nargs="*", default=["redis", "postgres"])
    parser.add_argument("--shrink", type=int, default=1, help="divide the large sizes by this")
    options = parser.parse_args()
    print("| store | what | measured | goal |\n|---|---|---|---|")
    for store in options.stores:
        for name in options.only:
            for row in known[name](store, options.shrink):
                print("", store, *row, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
