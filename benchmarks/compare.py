"""Runs celery-idem and its peers side by side: `python -m benchmarks.compare [--only TEXT] [--chart FILE]`."""

import argparse
import signal
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from .rig import Rig

NAMES = {
    "idem": "celery-idem",
    "results": "Celery with results",
    "bare": "bare Celery",
    "once": "celery-once",
    "powertools": "Powertools",
    "dramatiq": "Dramatiq",
    "dbos": "DBOS",
    "chains": "our chains",
}


class Case(NamedTuple):
    title: str
    call: tuple  # A function of rig/sender.py, and its arguments.
    goal: float | None = None  # As a multiple of the best peer.
    peers: tuple = ("results",)
    others: tuple = ()  # Reported, and no part of the goal.


def wide(slow, goal=None):
    return [
        Case("jobs of 20 ms", ("single", 200, 0.02), 0.95),
        Case("jobs of 200 ms", ("single", 20, 0.2), 0.95),
        Case("50 tasks on 3 queues", ("mixed", 3000 // slow), 0.95),
        Case("order flow on 3 queues", ("orders", 2000 // slow)),
        Case("Celery's own chain", ("native_chains", 1500 // slow), goal),
        Case("100 kB arguments", ("single", 400, 0, 100_000), goal),
        Case("idle latency", ("latency", 30), 1 / 1.5),
    ]


SETUPS = [
    (
        "Redis",
        {"store": "redis"},
        [
            Case("single calls", ("single", 4000), 2, ("results", "once", "powertools"), ("bare",)),
            Case("single calls, against Dramatiq", ("single", 4000), 1, ("dramatiq",)),
            Case("chains of 5", ("chains", 4000), 4.5),
            Case("chains of 5, against Dramatiq", ("chains", 4000), 1.5, ("dramatiq",)),
            Case("workflows of 5 steps, against chains", ("workflows", 4000), 0.8, ("chains",)),
            Case("10,000 members, chord", ("fan_out", 10_000), 3, ("results", "dramatiq")),
            Case("10,000 members, Batch", ("fan_out", 10_000, True), 3, ("results", "dramatiq")),
            Case("sending 10,000", ("send_in_bulk", 10_000), 10, ("results", "bare")),
            Case("direct call, first", ("direct", 2000), 1.2, ("powertools",)),
            Case("direct call, replayed", ("direct", 2000, True), 1, ("powertools",)),
            *wide(1),
        ],
    ),
    (
        "PostgreSQL",
        {"store": "postgres"},
        [
            Case("single calls", ("single", 2000), 2.5, ("results", "dbos")),
            Case("chains of 5", ("chains", 2000), 2.5, ("results", "dbos")),
            Case("workflows of 5 steps", ("workflows", 2000), 2, ("dbos",), ("chains",)),
            Case("workflows of 5 steps, against chains", ("workflows", 2000), 0.8, ("chains",)),
            Case("10,000 members, chord", ("fan_out", 10_000), 5),
            Case("10,000 members, Batch", ("fan_out", 10_000, True), 5),
            Case("sending 10,000", ("send_in_bulk", 10_000), 5),
            Case("direct call, first", ("direct", 1000), peers=()),
            Case("direct call, replayed", ("direct", 1000, True), peers=()),
            Case("sends in transactions", ("in_transactions", 1000), 1.5),
            Case("atomic=True", ("atomic", 1000)),
            *wide(2, 1),
        ],
    ),
    ("Redis, 1 ms away", {"store": "redis", "delay": 1}, [Case("single calls", ("single", 1000), 4)]),
    ("PostgreSQL, 1 ms away", {"store": "postgres", "delay": 1}, [Case("single calls", ("single", 1000), 4)]),
    ("Redis, RabbitMQ broker", {"store": "redis", "broker": "rabbitmq"}, [Case("single calls", ("single", 3000))]),
    ("Redis, threads pool", {"store": "redis", "pool": "threads"}, [Case("single calls", ("single", 3000))]),
    ("MariaDB", {"store": "mariadb"}, [Case("single calls", ("single", 1000))]),
]


def measure(rig, call):
    """Only the system whose turn it is may use the machine."""
    only_sending = call[0] == "send_in_bulk"
    rig.signal(signal.SIGCONT, [rig.sender] if only_sending else None)
    figure = rig.ask(*call)
    if only_sending:
        rig.signal(signal.SIGCONT)
        rig.ask("wait_for_last", call[1])
    rig.signal(signal.SIGSTOP)
    return figure


def compare(setup, cases, rounds, alone):
    """Yields each case with each system's figures, from runs that alternate between the systems."""
    with ExitStack() as stack:
        rigs, measured = {}, {}
        for case in cases:
            systems = ["idem"] if alone else ["idem", *case.peers, *case.others]
            for system in (system for system in systems if system not in rigs):
                rigs[system] = stack.enter_context(Rig("idem" if system == "chains" else system, **setup))
                rigs[system].signal(signal.SIGSTOP)
            # To a peer, a Batch is the chord that it has just run.
            calls = {s: case.call[:2] if case.call[0] == "fan_out" and s != "idem" else case.call for s in systems}
            calls["chains"] = ("chains", *case.call[1:])
            new = [system for system in systems if (system, calls[system]) not in measured]
            for _ in range(rounds):
                for system in new:
                    measured.setdefault((system, calls[system]), []).append(measure(rigs[system], calls[system]))
            yield case, {system: measured[system, calls[system]] for system in systems}


def line(where, case, figures):
    is_time = case.call[0] == "latency"
    speed = {system: median(values) ** (-1 if is_time else 1) for system, values in figures.items()}
    best = max((speed[peer] for peer in case.peers if peer in speed), default=None)

    def shown(system):
        low, middle, high = (f(figures[system]) * (1000 if is_time else 1) for f in (min, median, max))
        digits = 1 if middle < 100 else 0
        return f"{middle:,.{digits}f}{' ms' * is_time} ({low:,.{digits}f} to {high:,.{digits}f})"

    ratio = best and speed["idem"] / best
    goal = f"{case.goal:.2g}x{', short' if ratio and ratio < case.goal else ''}" if case.goal else ""
    peers = "; ".join(f"{NAMES[system]} {shown(system)}" for system in figures if system != "idem")
    return f"| {where} | {case.title} | {shown('idem')} | {peers} | {f'{ratio:.2f}x' if ratio else ''} | {goal} |"


def chart(path, results):
    from matplotlib.figure import Figure

    shown = [(where, case, figures) for where, case, figures in results if (case.goal or 0) > 1 and "," not in where]
    columns = {where: [r[1:] for r in shown if r[0] == where] for where, _, _ in shown}
    figure = Figure(figsize=(11, 8), layout="constrained")
    grid = figure.subplots(max(map(len, columns.values())), len(columns), squeeze=False)
    for column, (where, cases) in enumerate(columns.items()):
        for row, (case, figures) in enumerate(cases):
            axes, colours = grid[row][column], ["#1a7f64"] + ["#a9b0b8"] * (len(figures) - 1)
            bars = axes.barh([NAMES[s] for s in figures], list(map(median, figures.values())), color=colours)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
            axes.set_title(f"{where}: {case.title}, jobs a second", loc="left", fontsize=10, fontweight="bold")
            axes.set(xticks=[], xmargin=0.15, frame_on=False)
            axes.tick_params(length=0, labelsize=9)
            axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help='cases whose "store: title" has one of these texts')
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="without the peers")
    parser.add_argument("--chart", help="a PNG file to draw")
    options, results = parser.parse_args(), []
    print("| store | workload | celery-idem | peers | ratio | goal |\n|---|---|---|---|---|---|")
    for where, setup, cases in SETUPS:
        cases = [case for case in cases if any(text in f"{where}: {case.title}" for text in options.only)]
        for case, figures in compare(setup, cases, options.rounds, options.alone):
            results.append((where, case, figures))
            print(line(where, case, figures), flush=True)
    if options.chart:
        chart(options.chart, results)


if __name__ == "__main__":
    main()
