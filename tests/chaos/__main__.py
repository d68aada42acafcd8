"""Runs flows on real workers while processes, the broker and the store fail, then audits what the bodies did."""

import argparse
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import islice
from random import Random

import psutil
from django.core.management import call_command

from celery_idem import OutcomeUnknown, find_jobs
from celery_idem.model.rows import SECOND, Index, Lane, Phase
from celery_idem.runtime.engine import Engine

from ..support import ledger
from .audit import FAULTS, FIGURES, audit
from .plan import QUEUES
from .services import HOST, Postgres, Proxy, RabbitMQ, Redis, free_port

# Processes are forked from one that has imported everything, which makes a restart cheap.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["celery.bin.celery", "celery.apps.worker", "kombu.transport.redis", f"{__package__}.app"])
KINDS = {
    "kill-child": 4,
    "kill-worker": 2,
    "freeze": 3,
    "isolate-worker": 1,
    "warm-shutdown": 1,
    "cold-shutdown": 1,
    "kill-sender": 1,
    "kill-sender-at-commit": 1,
    "wipe-broker": 1,
    "restart-broker": 1,
    "double-messages": 1,
    "restart-store": 1,
    "cut-store": 1,
    "stall-store": 1,
}


class Node:
    """A sender or worker, which is started again whenever it has died."""

    def __init__(self, main, role, number, proxy):
        self.main, self.role, self.number, self.proxy = main, role, number, proxy
        self.busy = threading.Lock()
        self.start()

    def start(self):
        self.process = FORKS.Process(target=self.main, args=(self.role, self.number, self.proxy.port))
        self.process.start()
        self.pid = self.process.pid

    def is_ready(self):
        return ledger.flag(f"ready-{self.pid}")

    def children(self):
        with suppress(psutil.Error):
            return [child.pid for child in psutil.Process(self.pid).children()]
        return []

    def signal(self, number, pid=None):
        with suppress(ProcessLookupError):
            os.kill(pid or -self.pid, number)

    def kill(self):
        if self.process.is_alive():
            self.signal(signal.SIGKILL)
            self.process.kill()
        self.process.join()

    def keep_up(self):
        if self.busy.acquire(blocking=False):
            if not self.process.is_alive() and (self.role == "worker" or self.process.exitcode):
                self.signal(signal.SIGKILL)  # Any children that it left.
                self.start()
            self.busy.release()


class Chaos:
    def __init__(self, run, stack):
        # To show a missing token, a freeze has to outlast the frozen worker's turn to sweep as well as its lease.
        self.run, self.long = run, run.lease * (5 if run.sabotage == "token" else 1.5)
        self.database = stack.enter_context(Postgres())
        self.store = self.database if run.store == "postgres" else stack.enter_context(Redis(*Redis.DURABLE))
        self.broker = stack.enter_context(RabbitMQ() if run.broker == "rabbitmq" else Redis("appendonly yes"))
        self.proxies = [stack.enter_context(Proxy(self.store)) for _ in range(4)]
        self.store_busy, self.broker_busy = threading.Lock(), threading.Lock()
        # The first broker of the list is down throughout: its port is taken, and nobody listens on it.
        down = stack.enter_context(socket.socket())
        down.bind((HOST, free_port()))
        brokers = [self.broker.url.replace(f":{self.broker.port}/", f":{down.getsockname()[1]}/"), self.broker.url]
        os.environ["IDEM_CHAOS"] = json.dumps(
            {**vars(run), "broker_url": ";".join(brokers), "database_port": self.database.port}
        )
        self.program = import_module(f"{__package__}.app")
        self.program.connect(self.store.port)
        call_command("migrate", verbosity=0, skip_checks=True)
        self.sql("CREATE TABLE sale (flow int PRIMARY KEY); CREATE TABLE reservation (flow int)")
        self.nodes, self.dealt, self.unknown = [], Counter(), set()
        stack.callback(lambda: [node.kill() for node in self.nodes])
        self.workers = self.add("worker", self.proxies[:3])
        ledger.until(lambda: all(worker.is_ready() for worker in self.workers), 120)
        for name in ("go", "sender-0", "sender-1", "busy"):
            (ledger.folder() / name).touch()
        self.senders = self.add("sender", self.proxies[3:] * 2)

    def add(self, role, proxies):
        self.nodes += [Node(self.program.main, role, number, proxy) for number, proxy in enumerate(proxies)]
        return self.nodes[-len(proxies) :]

    def sql(self, statement):
        with self.database.connect() as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def wait(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for node in self.nodes:
                node.keep_up()
            time.sleep(0.05)

    @contextmanager
    def hitting(self, victim, fault):
        since = time.time()
        yield
        ledger.write("hit", victim, fault=fault, since=since)

    def strike(self, fault, luck):
        if fault.endswith("store"):
            with self.store_busy, self.hitting("store", fault):
                self.strike_store(fault)
        elif fault.endswith(("broker", "messages")):
            with self.broker_busy, self.hitting("broker", fault):
                self.strike_broker(fault)
        elif fault == "kill-sender-at-commit":
            ledger.set_flag("die")
        elif fault == "kill-sender":
            with (sender := self.senders[luck % 2]).busy:
                sender.kill()
        else:
            # Workers that are free come first and, for a freeze, the one in the middle of a long body.
            slow = int(ledger.until((ledger.folder() / "busy").read_text, 120)) if fault == "freeze" else 0
            able = self.workers[:2] if fault == "kill-child" else self.workers
            able = able[luck % len(able) :] + able[: luck % len(able)]
            worker = min(able, key=lambda w: (w.busy.locked(), slow not in (w.pid, *w.children())))
            with worker.busy:
                if not worker.process.is_alive():
                    worker.start()
                ledger.until(lambda: worker.is_ready() or not worker.process.is_alive(), 120)
                self.strike_worker(fault, worker, luck)
        self.dealt[fault] += 1

    def strike_worker(self, fault, worker, luck):
        children = worker.children() if fault == "kill-child" else []
        victim = children[luck % len(children)] if children else worker.pid
        if fault == "warm-shutdown":
            worker.signal(signal.SIGTERM, worker.pid)
            worker.process.join(self.run.lease * 3)  # A supervisor's patience.
            if not worker.process.is_alive():
                return  # This one explains no repeat.
        with self.hitting(victim, fault):
            if children:
                worker.signal(signal.SIGKILL, victim)
            elif fault == "freeze":
                worker.signal(signal.SIGSTOP)
                time.sleep(self.long)
                worker.signal(signal.SIGCONT)
            elif fault == "isolate-worker":
                worker.proxy.cut()
                time.sleep(self.long)
                with self.store_busy:
                    worker.proxy.mend()
            else:
                if fault == "cold-shutdown":
                    worker.signal(signal.SIGQUIT, worker.pid)
                    worker.process.join(self.run.lease * 3)
                worker.kill()

    def strike_store(self, fault):
        if fault == "restart-store":
            self.store.kill()
            self.store.start()
            return
        for proxy in self.proxies:
            proxy.cut() if fault == "cut-store" else proxy.stall()
        time.sleep(self.long)
        for proxy in self.proxies:
            proxy.mend()

    def strike_broker(self, fault):
        if fault == "wipe-broker":
            self.broker.wipe(QUEUES)
        elif fault == "restart-broker":
            self.broker.kill()
            self.broker.start()
        else:
            ledger.set_flag("double")
            time.sleep(self.run.lease)
            ledger.set_flag("double", False)

    def torment(self):
        run, random = self.run, Random(self.run.seed)
        kinds, faults = run.only or list(KINDS), []
        while len(faults) < run.faults:  # Every kind comes before any comes again.
            more = [kind for kind in kinds for _ in range(KINDS[kind] - 1)]
            faults += random.sample(kinds, len(kinds)) + random.sample(more, len(more))
        with ThreadPoolExecutor(64) as pool:
            strikes = []
            for fault in faults[: run.faults]:
                self.wait(run.pace * random.uniform(0.5, 1.5))
                strikes.append(pool.submit(self.strike, fault, random.randrange(6000)))
            while not all(strike.done() for strike in strikes):
                self.wait(0.1)
        for strike in strikes:
            strike.result()
        ledger.set_flag("die", False)

    def unfinished(self):
        """How much the store and the outbox still hold. A job that waits for a person is retried, and counted."""
        if self.run.plain:
            return 0
        for job in list(find_jobs(error=OutcomeUnknown, app=self.program.app)):
            if job.snapshot.unknown and job.id not in self.unknown:  # Once, or a broken lease would never let it end.
                self.unknown.add(job.id)
                job.retry()
        waiting = self.sql("SELECT COUNT(*) FROM celery_idem_outbox_entries")[0][0]
        store = Engine.of(self.program.app).store
        indexes = [name for name in store.indexes() if Index.parse(name).phase not in (Phase.SUCCEEDED, Phase.FLAG)]
        lasting = ("celery_idem.channel", "celery_idem.alias")  # Publications and ids are kept for days.
        indexes = [name for name in indexes if Lane.parse(Index.parse(name).lane).task not in lasting]
        return waiting + sum(store.count([(name, 0, 2**53) for name in indexes]))

    def settle(self):
        """Wait until the work has ended, or until nothing has happened for longer than any recovery takes."""
        size, changed, patience = 0, time.monotonic(), self.run.patience or 10 * self.run.lease
        while time.monotonic() - changed < patience:
            sent = all(sender.process.exitcode == 0 for sender in self.senders)
            if not self.unfinished() and sent and not self.run.plain and not self.unfinished():
                return
            self.wait(0.5)
            if size != (size := (ledger.folder() / "ledger").stat().st_size):
                changed = time.monotonic()

    def findings(self):
        self.settle()
        if self.run.plain:  # A worker that starts looks for messages that were never acknowledged.
            for worker in self.workers:
                worker.kill()
            self.settle()
        self.wait(self.long)  # A stale run may still be about to record itself.
        stored = {}
        if not self.run.plain:
            for job in find_jobs(state="SUCCESS", app=self.program.app):
                if (record := job.snapshot).task in self.program.app.tasks:
                    stored[job.id] = json.loads(record.result), record.due / SECOND
        found = audit(self.run, stored, dict(self.sql("SELECT flow, COUNT(*) FROM reservation GROUP BY flow")))
        found["jobs or outbox entries left stuck"] = ["see the output"] * self.unfinished()
        if found["jobs or outbox entries left stuck"]:
            self.show_stuck()
        return found

    def show_stuck(self):
        """The store ends with the run, so this is all that will be known of them."""
        print("Indexes:", *Engine.of(self.program.app).store.indexes(), sep="\n  ")
        jobs = (job for job in find_jobs(app=self.program.app) if job.snapshot.phase is not Phase.SUCCEEDED)
        for job in islice(jobs, 5):
            print(f"Stuck: {job.snapshot!r}", *(f"  member: {member.snapshot!r}" for member in job.members()), sep="\n")


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the flows and the order of faults")
    parser.add_argument("--flows", type=int, default=20_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--store", choices=("redis", "postgres"), default="redis")
    parser.add_argument("--broker", choices=("redis", "rabbitmq"), default="redis")
    parser.add_argument("--plain", action="store_true", help="plain Celery with acks_late; the store is its backend")
    parser.add_argument("--sabotage", choices=("token", "renewal", "relay"), help="break this, to see the audit fail")
    parser.add_argument("--only", nargs="+", choices=KINDS, metavar="FAULT", help=", ".join(KINDS))
    parser.add_argument("--lease", type=float, default=3)
    parser.add_argument("--pace", type=float, default=1.4, help="mean seconds from one fault to the next")
    parser.add_argument("--patience", type=float, help="seconds without progress that mean stuck (10 leases)")
    run = parser.parse_args()
    if run.plain and (run.store != "redis" or run.sabotage):
        parser.error("--plain needs --store redis, for its chords, and has nothing to sabotage")
    run.seconds, run.visibility = (run.faults + 1) * run.pace, 5 * run.lease
    return run


def main():
    run, began, folder = (
        parse(),
        time.monotonic(),
        tempfile.mkdtemp(prefix="idem-chaos-", dir=os.getenv("IDEM_CHAOS_LOGS")),
    )
    os.environ.pop("DJANGO_SETTINGS_MODULE", None)
    os.environ.update(IDEM_TEST_FOLDER=folder, C_FORCE_ROOT="1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped"))
    with ExitStack() as stack:
        chaos = Chaos(run, stack)
        chaos.torment()
        found = chaos.findings()
    rows = {"flows": run.flows, "faults": chaos.dealt.total()}
    rows.update({f"- {kind}": chaos.dealt[kind] for kind in KINDS if chaos.dealt[kind]})
    rows["bodies that kept the GIL past a lease"] = sum(name == "hog" for _, name in found["jobs"])
    rows.update({name: len(found[name]) for name in FIGURES})
    rows["jobs retried after OutcomeUnknown"] = len(chaos.unknown)
    rows.update({name: len(found[name]) for name in FAULTS}, seconds=round(time.monotonic() - began))
    title = f"{'acks_late' if run.plain else run.store + ' store'}, {run.broker} broker, seed {run.seed}"
    print(f"| {title:42} |   count |\n|{'-' * 44}|{'-' * 8}:|")
    print("\n".join(f"| {name:42} | {count:7,} |" for name, count in rows.items()))
    broken = {name: found[name][:5] for name in FAULTS if found[name]}
    if broken and not run.plain:
        sys.exit(f"\nThe promise was broken: {broken}\nThe ledger and the logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
