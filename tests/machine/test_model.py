"""Random histories against a model. The test plays every worker, so a run can end late, twice or never.

IDEM_MODEL_EXAMPLES sets the number of histories, and draws new ones.
"""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from celery_idem import InProgress, JobNotFound, chain, get_job, group, idempotent_task, step
from celery_idem.errors import Cancelled, Superseded
from celery_idem.machine import attempts, interests
from celery_idem.machine.attempts import Outcome
from celery_idem.model.keys import nonce
from celery_idem.model.rows import ENDED, Index, Phase
from celery_idem.model.runs import Chain, Run
from celery_idem.model.specs import Failure
from celery_idem.runtime.calls import always_new
from celery_idem.runtime.sweeper import sweep
from celery_idem.runtime.waker import place
from celery_idem.stores import Change, Claim, Write

from ..support.faults import assert_consistent, assert_empties, intercepted, records, rival_at

pytestmark = pytest.mark.stores("memory", "redis", "postgres")

# The clock moves in hours and every span ends on a half, so the time that the test itself takes decides nothing.
HOUR = 3600
LEASE, COUNTDOWN, BACKOFF, TTL, KEEP_FAILED = 1.5, 2.5, 2.5, 4.5, 9.5
ERROR = Failure.of(ValueError, "no")
OUTCOMES = {
    "succeed": Outcome(Phase.SUCCEEDED, "1"),
    "fail": Outcome(Phase.FAILED, error=ERROR),
    "back off": Outcome(Phase.BACKOFF, error=ERROR, delay=BACKOFF * HOUR),
}


def declare(name, **options):
    def body(value):
        raise AssertionError("The test ends each run itself")

    return idempotent_task(name=f"model.{name}", **options)(body)


once, fragile = declare("once", ttl=TTL * HOUR), declare("fragile", ttl=TTL * HOUR, on_crash="fail")
sync = declare("sync", ttl=0)
charge, refund, reserve, release, ship, mail, alert = (
    declare(name, ttl=365 * 24 * HOUR) for name in ("charge", "refund", "reserve", "release", "ship", "mail", "alert")
)


class Driver(RuleBasedStateMachine):
    def __init__(self, site, local):
        super().__init__()
        self.site, self.local, self.engine, self.store = site, local, local.engine, local.engine.store
        left = [Write(job.id, job.version, "", 0, "", "") for job in records(self.store).values()]
        if left:
            self.store.commit(Change(nonce(), left, drops=[job.id for job in records(self.store).values()]))
        self.engine.clock.reset()
        self.claims = []

    def spec(self, task, value=1):
        return self.engine.configs[task.name].spec([value], {}, {}, always_new)

    def take(self, task):
        lane = self.spec(task).lane
        index, pause = place(lane)

        def claim(tx):
            tx.claim = Claim(index, str(Index(Phase.RUNNING, lane)), nonce(), self.engine.leases.until(), pause)

        return self.engine.transact(claim).claimed

    def borrow(self, task):
        spec, token = self.spec(task), nonce()
        job = self.engine.transact(lambda tx: attempts.borrow(tx, spec, token)).value
        return job if job.token == token else None

    def record(self, claimed, outcome):
        return self.engine.transact(lambda tx: attempts.finish(tx, claimed, OUTCOMES[outcome]), [claimed], follow=False)

    def tidy(self):
        while sweep(self.engine, lambda phase: True)[0]:
            pass

    def act(self, id, action):
        try:
            return getattr(get_job(id), action)()
        except (JobNotFound, InProgress, Superseded) as error:
            return type(error)


@dataclass
class Expected:
    state: str
    due: float
    sent: bool = True
    holder: object = None
    direct: float | None = None
    again: float | None = None
    revoked: bool = False
    next_revoked: bool = False
    unknown: bool = False
    crashes: int = 0


class Keys(Driver):
    """One key of one kind of task. The model is the whole table of states."""

    def __init__(self, site, local, task):
        super().__init__(site, local)
        self.task, self.key, self.ttl = task, self.spec(task).key, 0 if task is sync else TTL
        self.now, self.job = 0, None

    @property
    def current(self):
        return self.engine.transact(lambda tx: tx.holder(self.key)).value

    def remembered(self):
        job = self.job
        spent = job and job.state in ("succeeded", "cancelled") and job.due + self.ttl <= self.now
        return None if spent else job

    def queue(self, due, waiting="later"):
        self.job.state, self.job.due, self.job.holder = waiting if due > self.now else "ready", due, None

    def start(self, due):
        self.job = Expected("", 0)
        self.queue(due)

    def end(self, state, unknown=False):
        job = self.job
        job.state, job.due, job.holder, job.direct, job.unknown = state, self.now, None, None, unknown
        if job.again is not None and not unknown:
            self.start(job.again)
        elif job.next_revoked and not unknown:  # The later run stands for the key, unless this one can be retried.
            job.state, job.next_revoked = "cancelled" if state == "succeeded" else state, False

    def put_back(self, delay):
        job = self.job
        if job.revoked:
            self.end("cancelled")
        elif job.direct is not None and not job.sent:
            self.end("failed")
        else:
            self.queue(max(job.direct or 0, self.now + delay), "backoff")
            job.direct = None

    def hold(self, claimed):
        self.job.state, self.job.due, self.job.holder = "running", self.now + LEASE, claimed
        self.claims.append(claimed)

    @rule(countdown=st.sampled_from([0, COUNTDOWN]))
    def send(self, countdown):
        job, due = self.remembered(), self.now + countdown
        is_busy = job and (job.state == "running" or job.unknown)
        if job and job.revoked and (job.state == "cancelled" or (is_busy and self.ttl)):
            with pytest.raises(Cancelled):
                self.task.apply_async([1], countdown=countdown * HOUR)
            return
        duplicate = self.task.apply_async([1], countdown=countdown * HOUR).duplicate
        if not job or (job.state == "failed" and not job.unknown):
            assert not duplicate
            self.start(due)
        elif is_busy and not self.ttl:
            assert duplicate == (job.again is not None)
            job.again = due if job.again is None else min(job.again, due)
        else:
            assert duplicate
            job.sent = True
            if job.state == "later" and due < job.due:
                self.queue(due)

    @rule()
    def call(self):
        claimed, job = self.borrow(self.task), self.remembered()
        fresh = not job or (job.state == "failed" and not job.unknown)
        assert bool(claimed) == (fresh or job.state in ("ready", "later", "backoff"))
        if fresh:
            self.job = Expected("", self.now, sent=False)
        if claimed:
            self.job.direct = max(self.job.due, self.now)
            self.hold(claimed)

    @rule()
    def claim(self):
        claimed = self.take(self.task)
        assert bool(claimed) == bool(self.job and self.job.state == "ready")
        if claimed:
            self.hold(claimed)

    @precondition(lambda self: self.claims)
    @rule(back=st.sampled_from([0, 0, 0, 1, 2]), outcome=st.sampled_from(list(OUTCOMES)))
    def finish(self, back, outcome):
        claimed = self.claims[-1 - back % len(self.claims)]
        holds = bool(self.job) and self.job.holder is claimed
        assert self.record(claimed, outcome).value == holds
        if holds:
            self.job.crashes = 0
            if outcome == "succeed":
                self.end("succeeded")
            elif outcome == "fail" and self.job.direct is None:
                self.end("failed")
            else:
                self.put_back(BACKOFF if outcome == "back off" else 0)

    @rule(hours=st.sampled_from([1, 2, 3, 5, 10]), swept=st.booleans())
    def wait(self, hours, swept):
        self.local.advance(hours * HOUR)
        self.now += hours
        if not swept:
            return
        self.tidy()
        job = self.job
        if not job or job.state == "ready" or job.due > self.now:
            return
        if job.state == "running":
            job.crashes += 1
            if self.task is fragile or job.crashes >= attempts.CRASHES:
                self.end("failed", unknown=True)
            else:
                self.put_back(0)
            self.local.advance(1)  # The jitter after a second crash.
            self.tidy()
        elif job.state in ("later", "backoff"):
            self.queue(job.due)
        elif not job.unknown and self.now > job.due + (KEEP_FAILED if job.state == "failed" else self.ttl):
            self.job = None

    @rule(action=st.sampled_from(["retry", "revoke", "resolve", "forget"]))
    def person(self, action):
        answer, job = self.act(self.current.id if self.current else "none", action), self.job
        if not job:
            assert answer is JobNotFound
        elif action == "retry":
            assert answer == (job.state in ("later", "backoff", "failed", "cancelled"))
            if job.state in ("failed", "cancelled"):
                job.sent, job.revoked, job.unknown, job.crashes = True, False, False, 0
            if answer:
                self.queue(self.now)
        elif action == "revoke":
            revoked_before = job.state == "running" and job.revoked
            assert answer == (job.state not in ("succeeded", "cancelled") and not revoked_before)
            if answer:
                job.revoked, job.again, job.next_revoked = True, None, job.next_revoked or job.again is not None
                if job.state != "running":
                    self.end("cancelled")
        elif job.state == "running":
            assert answer is InProgress
        elif action == "forget":
            self.job = None
        else:
            assert answer == (job.state != "succeeded")
            if answer:
                self.end("succeeded")

    @invariant()
    def the_store_agrees_with_the_model(self):
        stored = self.current
        assert (stored and (stored.phase.value, stored.unknown)) == (self.job and (self.job.state, self.job.unknown))


def flows():
    paid, reserved = step(charge.si(1), undo=refund.si(1)), step(reserve.si(1), undo=release.si(1))
    critical = chain(paid, reserved, ship.si(1))
    return [
        chain(critical, group(mail.si(1), mail.si(2), sync.si(1)), on_failure=alert.s()),
        chain(paid, group(ship.si(2), chain(mail.si(1), ship.si(3)))),
        group(critical, mail.si(2), mail.si(2)),
        critical,
    ]


TASKS = [charge, reserve, ship, refund, release, mail, sync, alert]
NUMBER = st.integers(0, 11)
MOVES = st.one_of(
    st.tuples(st.just("send"), NUMBER),
    st.tuples(st.just("run"), NUMBER, st.just("succeed")),
    st.tuples(st.just("run"), NUMBER, st.sampled_from(["succeed", "succeed", "fail"])),
    st.tuples(st.just("run"), NUMBER, st.sampled_from(["succeed", "fail", "back off", None])),
    st.tuples(st.just("finish"), NUMBER, st.sampled_from(list(OUTCOMES))),
    st.tuples(st.just("person"), NUMBER, st.sampled_from(["retry", "retry", "revoke"])),
    st.tuples(st.just("outsider"), st.sampled_from(["delay", "call", "mail", "sync", "wait", "wait"])),
)


class Orders(Driver):
    """Flows that share steps, with rivals and resent commits. The model is the shop's books."""

    def __init__(self, site, local):
        super().__init__(site, local)
        self.flows = flows()
        self.effects = {task.name: set() for task in TASKS}  # The runs that have succeeded.

    def balance(self, task, undo):
        return len(self.effects[task.name]) - len(self.effects[undo.name])

    def send(self, number):
        with suppress(Cancelled):
            self.flows[number % len(self.flows)].delay()

    def run(self, number, outcome):
        ready = {job.task for job in records(self.store).values() if job.phase is Phase.READY}
        tasks = [task for task in TASKS if task.name in ready]
        if tasks and (claimed := self.take(tasks[number % len(tasks)])):
            self.began(claimed)
            if outcome:
                self.ended(claimed, outcome)

    def began(self, job):
        self.claims.append(job)
        assert job.id not in self.effects[job.task], f"{job} runs again after its success"
        if job.task == charge.name:
            assert self.balance(charge, refund) == 0, "It charges twice"
        if job.task == refund.name:
            assert self.balance(charge, refund) == 1, "It refunds what is not charged"
        if job.task == release.name:
            assert self.balance(reserve, release) == 1, "It releases what is not reserved"
        # After a revocation, a person can retry a step for its own sake.
        if job.task in (ship.name, reserve.name) and self.is_for_an_order(job):
            assert self.balance(charge, refund) == 1, f"{job} runs for an order that is not paid"

    def is_for_an_order(self, job):
        def is_awaited(tx, run):
            flows = filter(None, (interests.flow_of(tx, i) for i in interests.each(tx, run) if i.state == "PENDING"))
            return any((isinstance(flow, Chain) and flow.undos) or is_awaited(tx, flow) for flow in flows)

        return self.engine.transact(lambda tx: is_awaited(tx, job)).value

    def ended(self, claimed, outcome):
        done = self.record(claimed, outcome)
        if done.value and outcome == "succeed":
            self.effects[claimed.task].add(claimed.id)
        self.engine.run_due(done.unfinished)

    def finish(self, number, outcome):
        if self.claims:
            self.ended(self.claims[-1 - number % min(len(self.claims), 3)], outcome)

    def person(self, number, action):
        jobs = [job for job in records(self.store).values() if isinstance(job, Run) and not job.succeeded]
        if jobs := sorted(jobs, key=lambda job: (job.task, job.key if job.ttl else "", job.phase)):
            self.act(jobs[number % len(jobs)].id, action)

    def outsider(self, what):
        if what == "wait":
            self.local.advance(3 * HOUR)
            self.tidy()
        elif what != "call":
            {"delay": charge, "mail": mail, "sync": sync}[what].delay_many([(1,)])
        elif claimed := self.borrow(charge):
            self.began(claimed)

    def make(self, move):
        getattr(self, move[0])(*move[1:])

    @rule(moves=st.lists(MOVES, min_size=1, max_size=3))
    def in_turn(self, moves):
        for move in moves:
            self.make(move)

    @rule(move=MOVES, rival=MOVES, point=st.integers(0, 4))
    def overtaken(self, move, rival, point):
        with rival_at(self.store, point, lambda: self.make(rival)):
            self.make(move)

    @rule(move=MOVES)
    def with_each_commit_sent_twice(self, move):
        def twice(real, change):
            reply = real(change)
            return real(change) if change.writes and reply.conflicts is None else reply

        with intercepted(self.store, "commit", twice):
            self.make(move)

    @invariant()
    def flows_and_members_agree(self):
        assert_consistent(self.store)

    def settle(self):
        for claimed in list(self.claims):
            self.ended(claimed, "succeed")
        self.local.advance(3 * HOUR)
        self.tidy()
        while any(job.phase is Phase.READY for job in records(self.store).values()):
            self.run(0, "succeed")
            self.tidy()

    def teardown(self):
        """Whatever has happened, nothing is stuck, a person can get every order through, and the store empties."""
        if sys.exc_info()[0]:
            return
        self.settle()
        left = records(self.store).values()
        if not any(job.being_undone for job in left):
            assert all(job.phase in ENDED for job in left)
        for _ in range(4):
            for job in records(self.store).values():
                if job.phase in (Phase.FAILED, Phase.CANCELLED):
                    self.act(job.id, "retry")
            self.settle()
        sent = [flow.delay() for flow in self.flows]
        self.settle()
        assert [job.state for job in sent] == ["SUCCESS"] * len(sent)
        assert (self.balance(charge, refund), self.balance(reserve, release)) == (1, 1)
        assert_empties(self.site, self.local)


def explore(site, local, machine, examples):
    local.configure({"lease": LEASE * HOUR, "keep_failed": KEEP_FAILED * HOUR, "keep_history": 0})
    asked = int(os.environ.get("IDEM_MODEL_EXAMPLES", 0))
    chosen = settings(
        max_examples=asked or (examples if site.store == "memory" else examples // 6),
        stateful_step_count=30,
        derandomize=not asked,
        database=None,
        report_multiple_bugs=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=chosen)


@pytest.mark.parametrize("kind", ["once", "sync", "fragile"])
def test_a_key_follows_the_table_of_states_in_any_history(site, local, kind):
    task = {"once": once, "sync": sync, "fragile": fragile}[kind]
    explore(site, local, lambda: Keys(site, local, task), 60)


def test_flows_keep_the_books_right_in_any_history(site, local):
    explore(site, local, lambda: Orders(site, local), 48)
