"""Plays a program's senders, workers and operator through the public API, and tells the books what it sees."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

from celery.exceptions import WorkerLostError
from django.db import connections, transaction

from celery_idem import (
    Batch,
    Cancelled,
    FlowError,
    InProgress,
    JobNotFound,
    KeyConflict,
    OutcomeUnknown,
    StoreUnavailable,
    Superseded,
    current_job,
    find_jobs,
)
from celery_idem.runtime.sweeper import sweep
from celery_idem.testing.harness import Crash

from ...support.faults import assert_consistent, intercepted, rival_at
from .books import BY_HAND, Books, short
from .handles import Handles
from .language import COUNTDOWN, Action, Call, calls_in
from .tasks import TASKS, Spoiled, build, callbacks

FAILURES = (Spoiled, Cancelled, FlowError, InProgress, JobNotFound, OutcomeUnknown, StoreUnavailable, WorkerLostError)
FAILURES += (KeyConflict,)
REFUSALS = (FlowError, InProgress, JobNotFound, Superseded)
BATCH_REFUSALS = (InProgress, KeyConflict, JobNotFound)  # The last, if it is forgotten while its block runs.


@dataclass
class Turn:
    """One action in progress, on one thread."""

    began: float
    paused: set
    meanwhile: tuple = ()
    outcome: str = ""
    direct: int = 0
    returned: list = field(default_factory=list)


def commit_twice(real, change):
    reply = real(change)
    return real(change) if change.writes and reply.conflicts is None else reply


class Player:
    def __init__(self, program, local, alias):
        self.local, self.alias = local, alias
        self.books = Books()
        self.handles = Handles(self.books)
        self.works = {work.name: work for work in program.works}
        self.spoiled, self.paused = set(), set()
        self.turns, self.running, self.trace = [], [], []

    def note(self, text):
        self.trace.append(f"{'  ' * len(self.turns)}{text}")

    def play(self, action):
        self.note(action.verb + "".join(f" {arg}" for arg in action.args))
        if action.verb == "by_id":  # The job is chosen first, so that a rival comes into the action itself.
            verb, *choice = action.args
            if not (job := self.choose(*choice)):
                return
            action = replace(action, verb="act", args=(verb, job))
        in_body = action.at is None
        turn = Turn(self.books.now, set(self.paused), action.meanwhile if in_body else ())
        self.turns.append(turn)
        store = self.local.engine.store
        with ExitStack() as faults:
            if action.twice:
                faults.enter_context(intercepted(store, "commit", commit_twice))
            if action.meanwhile == (Action("outage"),):
                faults.enter_context(suppress(StoreUnavailable))
                faults.enter_context(rival_at(store, action.at, self.outage))
            elif not in_body:
                faults.enter_context(rival_at(store, action.at, lambda: self.elsewhere(action.meanwhile)))
            getattr(self, action.verb)(*action.args)
        self.turns.pop()
        for effect in turn.returned:
            effect.recorded |= turn.began == self.books.now
        if not self.turns:
            self.check()

    def check(self):
        self.handles.look()
        assert not self.books.broken, self.books.broken[0]
        assert_consistent(self.local.engine.store)

    def hear_failure(self, sender, error, **details):
        known = isinstance(error, FAILURES) or "idem.crash" in str(error)
        known &= not isinstance(error, KeyConflict) or "was then undone" in str(error) or "no new members" in str(error)
        self.books.expect(known, "A job fails only for a cause in the program", repr(error))

    def elsewhere(self, actions):
        """On a thread of its own, so that no job counts these calls as its own. This one stands still meanwhile."""

        def play():
            try:
                for action in actions:
                    self.play(action)
            finally:
                connections.close_all()

        with ThreadPoolExecutor(1) as pool:
            error = pool.submit(play).exception()
        if error:
            self.books.expect(False, f"An action raised {type(error).__name__}", error)
            raise error

    # Senders.

    def learn(self, shape):
        self.works.update({call.work.name: call.work for call in calls_in(shape)})

    def send(self, shape):
        self.learn(shape)
        is_batch = getattr(shape, "kind", "") == "batch"
        self.books.ask(shape)
        tick = next(self.books.ticks)
        try:
            with suppress(*BATCH_REFUSALS * is_batch):
                job = self.fill(shape) if is_batch else build(shape).delay()
                return self.handles.keep(shape, job, tick)
        except Cancelled:
            self.books.expect(self.books.touched["revoke"], "Only a revocation closes a key", shape)

    def fill(self, shape, inside=lambda: None):
        with Batch(shape.key or None, **callbacks(shape)) as batch:
            batch.add(build(member) for member in shape.members)
            inside()
        return batch.job

    def abandon(self, shape):
        def fail():
            raise Spoiled

        self.learn(shape)
        self.books.ask(shape)
        with suppress(Spoiled, Cancelled, *BATCH_REFUSALS):
            self.fill(shape, fail)

    def transaction(self, ending, shape):
        with suppress(Spoiled, Cancelled, *BATCH_REFUSALS), transaction.atomic(self.alias):
            if ending == "commit":
                self.send(shape)
            else:
                self.fill(shape) if shape.kind == "batch" else build(shape).delay()
                raise Spoiled

    def direct(self, work, outcome):
        self.books.ask(Call(work))
        self.turns[-1].outcome = outcome
        # A job that replaces itself has no result for its caller, and with ttl=0 says so with a RuntimeError.
        # So does an ordered task.
        with suppress(Crash, *FAILURES, *[RuntimeError] * (work.does == "replace" or work.task == "ordered")):
            self.call(work)

    def call(self, work):
        turn = self.turns[-1]
        turn.direct += 1
        try:
            receipt = short(TASKS[work.task](name=work.name))
        finally:
            turn.direct -= 1
        if turn.began == self.books.now and work.does != "replace":
            self.books.rely(receipt, "a direct call")

    # Workers and time.

    def run(self, number, outcome):
        self.turns[-1].outcome = outcome
        self.local._offline.run_next()
        if lanes := sorted(self.sweep()):
            self.local._run_next(lanes[number % len(lanes)])

    def sweep(self):
        return sweep(self.local.engine, lambda phase: True)[1]

    def drain(self):
        self.local.drain()

    def wait(self, seconds):
        self.books.now += seconds
        self.local.advance(seconds)

    def outage(self):
        self.note("The store misses one request")
        raise StoreUnavailable("The store is away")

    def spoil(self, what):
        self.spoiled.add(what)

    def mend(self, what):
        self.spoiled.discard(what)

    # The operator.

    def pause(self, task):
        TASKS[task].pause()
        self.paused.add(task)

    def resume(self, task):
        for paused in (self.paused, *(turn.paused for turn in self.turns)):
            paused.discard(task)
        TASKS[task].resume()
        self.paused.discard(task)

    def subject(self, job):
        """The work that a job is for, or else "flow", "refund" or "hook"."""
        if not job.name.startswith("programs."):
            return "flow"
        task = job.name.removeprefix("programs.").removesuffix("_each").removesuffix("_ordered")
        return task if task in ("refund", "hook") else self.works.get(job.kwargs.get("name"), "flow")

    def listed(self, **filters):
        """In an order that depends on neither ids nor the time, so that a seed picks the same job again."""
        jobs = list(find_jobs(**filters))[::-1]
        return sorted(jobs, key=lambda job: (job.name, job.kwargs.get("name", "")))

    def choose(self, among, number):
        if among in ("handle", "member"):
            jobs = self.handles.jobs(members=among == "member")
        else:
            jobs = self.listed(state="FAILURE" if among == "failed" else None)
        return jobs[number % len(jobs)] if jobs else None

    @contextmanager
    def touching(self, verb, subjects, revoked):
        """The books hear of an action before and after it, since a rival may come between."""
        self.books.touch(verb, subjects, revoked)
        yield
        self.books.touch(verb, subjects, revoked)

    def act(self, verb, job):
        try:
            state, subject = job.state, self.subject(job)
        except JobNotFound:
            return
        self.note(f"{verb} {job.name} {short(job.args)} {job.kwargs} {job.id[:6]}, which is {state}")
        # The id of a Celery message, or of a member that waits for its batches, stands for a flow round the work.
        wrapped = getattr(subject, "does", "") in ("open", "replace") or self.handles.has_canvases
        nested = verb == "retry" and subject == "flow" and job.id not in [each.id for each in self.handles.jobs(False)]
        subjects = [subject, *["flow"] * wrapped, *(self.works.values() if nested else ())]
        with self.touching(verb, subjects, state == "REVOKED"), suppress(*REFUSALS):
            special = {
                "free": lambda: job.revoke(free=True),
                "reschedule": lambda: job.reschedule(countdown=COUNTDOWN * (len(self.trace) % 2)),
                "resolve": lambda: self.resolve(job, subject),
            }
            self.note(f"-> {(special.get(verb) or getattr(job, verb))()}")

    def resolve(self, job, subject):
        """The books hear of it first, since a rival may act on it before `resolve()` returns."""
        books, changed = self.books, False
        if subject in ("flow", "hook"):
            return job.resolve(BY_HAND)
        if subject == "refund":
            effect = books.undone_by(self.works[job.kwargs["name"]], short(job.args), BY_HAND)
            known = BY_HAND in effect.refunds or job.state == "SUCCESS"
            effect.refunds.update([BY_HAND] * (not known))
        else:
            effect = books.effect(subject, tuple(short(job.args)), key := object())
            effect.returned = True
        try:
            return (changed := job.resolve(effect.receipt))
        finally:
            if subject != "refund" and not changed:
                del books.effects[subject][key]
            elif subject != "refund":
                effect.recorded = True
            elif not (changed or known):
                effect.refunds.discard(BY_HAND)

    def by_filter(self, verb, task, state):
        everything = [*self.works.values(), "flow", "refund", "hook"]
        wanted = {"celery_idem.*": "flow"}.get(task, task)
        subjects = [each for each in everything if wanted in (None, getattr(each, "task", each))]
        wrapped = any(getattr(each, "does", "") in ("open", "replace") for each in subjects)
        subjects += self.works.values() if verb == "retry" and "flow" in subjects else ()
        with self.touching(verb, [*subjects, *["flow"] * wrapped], state in (None, "REVOKED")):
            self.note(f"-> {getattr(find_jobs(task=TASKS.get(task, task), state=state), verb)()}")

    # Bodies.

    @contextmanager
    def body(self, task, subject, text):
        """Yields whether this body must fail, and whether its lease is sure to hold."""
        turn, books, name = self.turns[-1], self.books, task.name.removeprefix("programs.")
        outcome, turn.outcome = turn.outcome or ("fail" if subject in self.spoiled else "succeed"), ""
        job = current_job()
        self.note(f"{text} begins as {job.id[:6]} under {job.idempotency_key[:6]}, to {outcome}")
        holds = turn.began == books.now
        rivals = [other for other in self.running if other[0].began == books.now and holds]
        books.expect(turn.direct or name not in turn.paused, "A paused task does not start", name)
        if name not in ("derived", "each", "refund", "refund_ordered", "hook", "hook_each"):
            books.expect(all(other[1] != subject for other in rivals), "Two runs of a key never overlap", subject)
        if name in ("limited", "ordered") and not turn.direct:
            books.expect(all(other[2] != name for other in rivals), "A limit holds", subject)
        self.running.append((turn, subject, "" if turn.direct else name))
        try:
            yield outcome, holds
            self.interlude()
        finally:
            self.running.pop()
        if outcome == "fail":
            raise Spoiled(text)
        if outcome == "crash":
            self.local.crash(task)

    def interlude(self):
        turn = self.turns[-1]
        actions, turn.meanwhile = turn.meanwhile, ()
        if actions:
            self.elsewhere(actions)

    def work(self, task, name, given):
        work, given, books = self.works[name], tuple(short(given)), self.books
        key = current_job().idempotency_key
        with self.body(task, work, f"{work}{list(given)}") as (outcome, holds):
            if holds:
                books.begin(work, given, key)
            effect = books.effect(work, given, key) if outcome != "fail" else None
            if work.does:
                self.learn(work.inner)
                # Each attempt sends new messages for Celery's own canvas, and nothing matches those.
                anew = work.task == "sync" or (work.does == "send" and getattr(work.inner, "native", False))
                books.ask(work.inner, object() if anew else key)
                self.use_inner(work, outcome)
        if outcome == "succeed" or work.does == "replace":
            effect.returned, effect.job = True, current_job().id
            self.turns[-1].returned.append(effect)
        if work.does == "replace":
            self.local._crashes.clear()
            return task.replace(build(work.inner))
        return effect.receipt + "." * 2500 * work.large

    def use_inner(self, work, outcome):
        def inside():
            self.interlude()
            if outcome == "fail":
                raise Spoiled(work.name)

        if work.does == "open":
            self.fill(work.inner, inside)
        elif work.does == "call":
            self.call(work.inner.work)
        elif work.does == "add" and (batch := current_job().batch):
            batch.add(build(work.inner))
        elif work.does == "send":
            with suppress(Cancelled):
                build(work.inner).delay()

    def refund(self, task, name, given):
        with self.body(task, "refund", f"refund of {name}{short(given)}") as (outcome, _):
            if outcome != "fail":
                self.books.refund(self.works[name], short(given), current_job().idempotency_key)

    def callback(self, task, event, given):
        with self.body(task, "hook", f"{event} of {given[0]['id'][:6]}"):
            self.books.callback(event, given[0], current_job().idempotency_key)
