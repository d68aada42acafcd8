"""Converts one record of format 1 into the runs, or the piece of housekeeping, that it stands for."""

from typing import TypeVar

from ...errors import DamagedRecord
from ...machine import actions, interests, lifecycle, outcomes, steps, values
from ...machine.members import error_of
from ...machine.transaction import Transaction
from ...model.housekeeping import Limiter, RevokedId
from ...model.interests import UNDO, Interest, Member
from ...model.keys import as_id, digest
from ...model.limiters import LimiterState
from ...model.rows import NEVER, SUCCESS, Counts, Lane, Phase
from ...model.runs import (
    Attempt,
    Batch,
    BatchWait,
    Chain,
    Damaged,
    Flow,
    Group,
    Mode,
    Record,
    Relay,
    Replaced,
    Run,
    Task,
)
from ...model.specs import Failure, JobSpec, Kind
from ...model.stored import encode
from . import format1, members, specs
from .masks import Masks
from .reader import Reader, next_id, past_id, request_id, run_id
from .specs import failure
from .writer import Writer

R = TypeVar("R", bound=Run)
_TYPES: dict[Kind, type[Run]] = {kind.kind: kind for kind in (Task, Chain, Group, Batch, Relay)}
_PHASES = {phase.value: phase for phase in Phase}


def is_job(old: format1.Record) -> bool:
    return old.phase not in ("upkeep", "flag")


class Converter:
    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader, self._writer = reader, writer

    @property
    def _tx(self) -> Transaction:
        return self._writer.tx

    def housekeeping(self, old: format1.Record) -> None:
        """Limiters' queues and places are left behind: held jobs ask their limiters again, in order."""
        tx, task = self._tx, Lane.parse(old.lane).task if old.lane else "celery_idem.unknown"
        if old.phase == "flag" and not task.startswith("celery_idem."):
            actions.set_paused(tx, task, True)
        elif (limits := specs.limits(old.gate)) and old.next_start > tx.now and not tx.get(old.id, Record):
            limiter = tx.create_own(Limiter, old.id)
            limiter.state = LimiterState(limits[0].rules, next_start=old.next_start, lanes=old.names)
            limiter.due = old.next_start
        elif old.owner and old.owner == old.run and not tx.get(old.id, Record):
            tx.create_own(RevokedId, old.id).due = old.due

    def job(self, old: format1.Record, gets_key: bool) -> None:
        runs = [self._damaged(old)] if old.damaged or old.phase not in _PHASES else self._runs(old)
        for run in runs:
            run.current = run.current and gets_key
            if run.ended and not run.keep:
                run.keep = lifecycle.retention(self._tx, run)

    def _damaged(self, old: format1.Record) -> Run:
        run = self._tx.create(Damaged(id=run_id(old.id), key=old.id, current=True, text=old.damaged or encode(old)))
        run.error = Failure.of(DamagedRecord, f"Job {run.id} cannot be read")
        run.lane, run.phase = old.lane or str(Lane("celery_idem.unknown")), _PHASES.get(old.phase, Phase.FAILED)
        run.due = run.sent_at = min(old.due % NEVER, self._tx.now)
        if run.phase in (Phase.SUCCEEDED, Phase.CANCELLED):
            run.keep = old.keep
        else:
            run.phase = Phase.FAILED
        return run

    def _runs(self, old: format1.Record) -> list[Run]:
        reader = self._reader
        run = self._undone_step(old) if old.kind == "undo" else self._run(old)
        members.add_interests(reader, self._tx, run, (w for w in old.waiters if not members.awaits_next(old, w)))
        return [run, self._next_run(old, old.again, run)] if old.again else [run]

    def _create(self, kind: type[R], old: format1.Record, spec: JobSpec) -> R:
        tx, time = self._tx, old.due % NEVER
        run = tx.create(kind(id=run_id(old.id), key=old.id, current=True, origin=old.run))
        lifecycle.assign(tx, run, spec)
        run.phase, run.due, run.token, run.mode = _PHASES[old.phase], old.due, old.token, _mode(old)
        if run.phase is Phase.HELD:
            run.phase, run.due = Phase.LATER, min(old.ticket or old.due, tx.now)
        run.history = tuple(Attempt(a.ended, a.took, a.worker, failure(a.error)) for a in old.history)
        run.attempts, run.crashes, run.error, run.unbound = (
            old.attempts,
            old.crashes,
            failure(old.error),
            failure(old.unbound),
        )
        run.sent, run.frees_key = old.sent or run.succeeded, old.expired
        run.sent_at = min(old.history[0].ended - old.history[0].took if old.history else time, tx.now)
        if old.history or run.phase in (Phase.RUNNING, Phase.PARKED, Phase.SUCCEEDED):
            run.started = run.sent_at
        masks = Masks(self._reader, old)
        if isinstance(run, Task):
            masks.take_from_chain(old, run)
        masks.run(run)
        if run.succeeded:
            result = masks.result(self._reader.value(old, "result"))
            run.result, run.identity = values.store(tx, run, "result", result), old.identity
        if any(old.counts[4:]):
            tx.add(run.id, Counts(duplicates=old.counts[4]))
        return run

    def _run(self, old: format1.Record) -> Run:
        reader, kind = self._reader, members.kind_of(old)
        spec = specs.call(reader, old, reader.value(old, "args"))
        if old.kind == "task":
            return self._task(old, self._create(Task, old, spec))
        orders = reader.steps(old) if kind is not Kind.BATCH else ()
        spec.steps = tuple(specs.spec(reader, order) for order in orders)
        copied = members.copy_members(reader, self._writer, old)
        run = self._create(
            Replaced if kind is Kind.TASK else BatchWait if old.kind == "tail" else _TYPES[kind], old, spec
        )
        self._tx.add(run.id, copied.counts)
        for stand_in in copied.stand_ins:
            self._tx.create(stand_in)
        run.has_parts = True
        if run.phase is Phase.PARKED and not copied.counts.open:
            run.due %= NEVER
        if isinstance(run, Flow):
            run.fired = old.fired
        if isinstance(run, Replaced):
            run.step = values.store(self._tx, run, "step", encode(spec.steps[0])) if orders else ""
            self._task(old, run)
        elif isinstance(run, Relay) and digest(old.fingerprint[:32], old.fingerprint[32:])[:16] in (old.run, old.stamp):
            run.stamp = as_id(digest(old.fingerprint[:32], old.fingerprint[32:]))  # Its message may come again.
        elif isinstance(run, Chain):
            self._chain(old, run, copied.first_undone)
        elif isinstance(run, Group):
            self._group(old, run, spec)
        return run

    def _task(self, old: format1.Record, run: Task) -> Task:
        reader, tx = self._reader, self._tx
        run.effect, run.expires, run.borrowed = old.effect, old.expires, old.borrowed
        run.batches = tuple(map(run_id, old.batches))
        if old.cause:
            steps = (run_id(waiter.flow) for waiter in old.waiters if waiter.kind == "undo" and reader.flow_of(waiter))
            run.undoes = next(steps, past_id(old.cause))
        if (undoer := old.undoer) and (chain := reader.flow_of(undoer)) and chain.phase != "succeeded":
            if undo := reader.steps(chain, undoer.position, undoer.position + 1)[0].undo:
                run.undo_call = values.store(tx, run, "undo", encode(specs.spec(reader, undo)))
            if run.succeeded:  # Nobody else has relied on it, so its chain may still undo it.
                run.sent = False
                interests.save(tx, run, _step_interest(chain, undoer.position))
        return run

    def _chain(self, old: format1.Record, chain: Chain, first_undone: int | None) -> None:
        chain.reached = old.reached
        chain.cursor = old.cursor + old.awaiting if first_undone is None else first_undone
        if old.undoing is None:
            return
        last = self._reader.member(old, str(old.cursor)) if old.awaiting and not old.revoked else None
        if last:
            step = Member(run=run_id(last.job), task=last.task, error=failure(last.error))
            Masks(self._reader, old).member(step, self._reader.record(last.job), in_batch=False)
            chain.cause = error_of(step)
        else:
            chain.cause = chain.error if chain.error and not old.revoked else lifecycle.revocation(chain)

    def _group(self, old: format1.Record, group: Group, spec: JobSpec) -> None:
        if isinstance(group, Batch):
            group.block, group.opener = request_id(old.id, old.opening), run_id(old.opener)
            group.closed = old.closed or group.succeeded
        elif isinstance(group, BatchWait):
            steps.assign(self._tx, group, ())
            group.lane, group.batches = str(Lane(outcomes.BATCH_WAIT)), tuple(run_id(step.key) for step in spec.steps)
            key = next((waiter.stands_for for waiter in old.waiters), "")
            group.member = Member(state=SUCCESS, run=past_id(old.cause), key=key, result=spec.args)
            if key and (job := self._reader.record(key)) and job.run == old.cause:
                group.member.run = group.parent = run_id(key)
                group.member.task, group.member.ended = Lane.parse(job.lane).task, job.due
        group.size, group.reached = old.size, old.cursor
        if old.resuming is not None and not old.revoked:  # It goes on behind the members that it has sent again.
            group.mode, group.cursor = Mode.RETRIED if old.forced else Mode.RESUMED, old.resuming

    def _undone_step(self, old: format1.Record) -> Task:
        """Format 1 put this record in the step's place. The step's result was left only in its chain."""
        reader, tx = self._reader, self._tx
        run = self._create(Task, old, specs.call(reader, old, reader.value(old, "args")))
        run.phase, run.due, run.mode, run.sent = Phase.SUCCEEDED, run.sent_at, Mode.RUN, False
        key, told = reader.steps(old)[0].id, reader.member(old, "0")
        run.result, run.undo, run.undone = "null", run_id(key), bool(told and told.state == SUCCESS)
        undo = reader.record(key)
        for waiter in undo.waiters if undo else ():
            chain = reader.flow_of(waiter) if waiter.position == UNDO and waiter.kind == "chain" else None
            position = int(waiter.name.removeprefix("undo"))
            if chain and (step := reader.member(chain, str(position))) and step.job == old.id:
                result = Masks(reader, chain).result(step.result)
                run.origin, run.due, run.result = step.run, step.ended, values.store(tx, run, "result", result)
                run.sent_at = run.started = step.ended
                interests.save(tx, run, _step_interest(chain, position, withdrawn=True))
        return run

    def _next_run(self, old: format1.Record, order: format1.Order, before: Run) -> Run:
        tx, spec = self._tx, specs.spec(self._reader, order)
        run = tx.create(_TYPES[spec.kind](id=next_id(old), key=old.id, origin=order.stamp, sent=old.sent_again))
        lifecycle.assign(tx, run, spec)
        run.phase, run.due, run.sent_at, run.unbound = (
            Phase.NEXT,
            order.at,
            min(order.at, tx.now),
            failure(order.unbound),
        )
        before.next, run.after = run.id, before.id
        if isinstance(run, Task):
            run.expires = order.expires_at
        if isinstance(before, Task) and before.undone:
            before.current, run.current, run.after, run.phase = False, True, "", Phase.LATER
        if old.kind == "undo" and old.revoked:  # Only the run that waits for an undo can be revoked.
            run.phase, run.due, run.mode, run.error = Phase.CANCELLED, tx.now, Mode.REVOKE, lifecycle.revocation(run)
        else:
            members.add_interests(self._reader, tx, run, (w for w in old.waiters if members.awaits_next(old, w)))
        return run


def _mode(old: format1.Record) -> Mode:
    ended = old.phase in ("succeeded", "failed", "cancelled")
    if old.revoked:
        return Mode.REVOKED if ended else Mode.REVOKE
    if ended:
        return Mode.RUN
    if old.resuming is not None:
        return Mode.RETRY if old.forced else Mode.RESUME
    if old.restart:
        return Mode.RETRIED if old.forced else Mode.RESUMED
    # A chain that is going backwards would take RETRIED for the wish to start again.
    return Mode.RETRIED if old.forced and old.undoing is None else Mode.RUN


def _step_interest(chain: format1.Record, position: int, withdrawn: bool = False) -> Interest:
    interest = Interest(flow=run_id(chain.id), slot=str(position), position=position, state=SUCCESS)
    interest.undoable, interest.withdrawn = True, withdrawn
    return interest
