"""`Batch`: a group that is filled as a stream."""

from collections.abc import Iterable
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property, partial
from types import TracebackType
from typing import Any

from celery import Celery
from msgspec.structs import replace

from ..errors import Cancelled, IdemError, InProgress, JobNotFound
from ..machine import attempts, batch
from ..machine.batch import Feed
from ..machine.transaction import Transaction
from ..model.keys import chosen_key, digest, new_id, scoped, set_key
from ..model.runs import Run
from ..model.specs import JobSpec, Kind
from ..runtime.asking import hand_down
from ..runtime.current import Calls, note_sender, numbering, running
from ..runtime.direct import lease
from ..runtime.eager import eagerly
from ..runtime.engine import Engine
from ..runtime.guards import replaying
from ..runtime.outbox import Entry, defer
from ..runtime.recovery import reclaim_for_caller
from ..runtime.replay import Pass
from ..runtime.sending import chunks
from .flows import Compiler, Flow, app_of
from .job import Job


def _each(members: Any) -> Iterable[Any]:
    return [members] if isinstance(members, dict | Flow) or not isinstance(members, Iterable) else members


class OpenBatch:
    """A batch that can be added to. A running member gets one from `current_job().batch`."""

    def __init__(self, engine: Engine, targets: list[Feed]) -> None:
        self._engine, self._targets = engine, targets
        self._compiler = Compiler(engine, numbering(), repeatable=True)
        self._run, self._token = running.get(), ""

    @cached_property
    def job(self) -> Job[Any]:
        return Job(self._engine, self._targets[0].batch)

    def add(self, members: Any) -> None:
        """Add a signature, a flow, or any iterable of them. They start at once; an iterable is much faster."""
        for chunk in chunks(map(self._compiler.spec, _each(members))):
            for spec in chunk:
                note_sender(spec)
                if isinstance(self._run, Pass):
                    hand_down(self._run, spec)
            self._add_to_each(tuple(chunk))

    def _add_to_each(self, specs: tuple[JobSpec, ...]) -> None:
        """A batch that has been revoked meanwhile must not stop a member that another batch still waits for."""
        refusals: list[Exception] = []
        for target in self._targets:
            try:
                self._feed(replace(target, adds=specs))
            except (Cancelled, JobNotFound) as error:
                refusals.append(error)
        if len(refusals) == len(self._targets):
            raise refusals[0]

    def _feed(self, step: Feed) -> None:
        engine, run = self._engine, self._run

        def decide(tx: Transaction) -> str:
            tx.new_work = bool(step.adds)
            if run and not attempts.holding(tx, run.job):
                raise InProgress(f"{run.job} has lost its lease, so it can no longer change a batch")
            return batch.feed(tx, step, self._token).id

        if engine.transactions.is_open():
            if step.opens:
                engine.transact(lambda tx: batch.openable(tx, step, ""))  # Refused now, the caller hears of it.
            in_outbox = defer(engine, Entry(feed=replace(step, leased=bool(self._token))))
            if step.opens and step.block:
                self.job = Job(engine, step.block.id, sent=step.block, in_outbox=in_outbox)
            return
        engine.transactions.flush()  # What this thread added in a transaction comes before a close.
        with eagerly(engine):
            id = engine.transact(decide).value
            if step.opens:
                self.job = Job(engine, id)


class Batch(OpenBatch):
    """Use it in a `with` block. Each callback runs at most once, with the batch's status as first argument."""

    def __init__(
        self,
        key: Any = None,
        *,
        on_success: Any = None,
        on_complete: Any = None,
        on_failure: Any = None,
        app: Celery | None = None,
    ) -> None:
        given = {"on_success": on_success, "on_complete": on_complete, "on_failure": on_failure}
        run = running.get()
        engine = Engine.of(app or app_of(on_success or on_complete or on_failure) or (run and run.engine.app))
        callbacks = Compiler(engine, numbering(), repeatable=True).callbacks(**given)
        scope = engine.scopes.current()
        if key is None:
            # In a job, this is the same on each attempt: the nth block with these callbacks.
            block = digest("batch", *(name + spec.key for name, spec in (callbacks or {}).items()))
            name = numbering()(scoped(block, scope))
        else:
            name = chosen_key(key, "a batch")
        self._spec = JobSpec(lane=Kind.BATCH.lane, kind=Kind.BATCH, callbacks=callbacks, scope=scope)
        set_key(self._spec, digest("batch", name))
        self._next_id = new_id()
        super().__init__(engine, [])
        self._block: ExitStack | None = None
        # In a workflow a wait can end the block at any line, so the batch is opened and filled when the block ends.
        self._held: list[Any] | None = None

    @cached_property
    def job(self) -> Job[Any]:
        """Before the block is entered: the batch that has its key, or else the one that it will start."""
        found = self._holder()
        return Job(self._engine, found.id if found else self._next_id)

    def _holder(self) -> Run | None:
        return self._engine.transact(lambda tx: tx.holder(self._spec.key)).value

    def __enter__(self) -> "Batch":
        engine, run = self._engine, running.get()
        if self._block or self._held is not None:
            raise InProgress("This batch is already open")
        if replaying.get():
            self._held = []
            return self
        note_sender(spec := replace(self._spec, id=self._next_id))
        self._targets = [Feed(block=spec)]
        self._next_id, self._run = new_id(), run
        if found := self._holder():
            reclaim_for_caller(engine, found)
        with ExitStack() as block:
            # In a transaction, the block reaches the store after the commit, under a lease named by its id.
            self._token = "" if engine.transactions.is_open() else block.enter_context(lease(engine))
            self._feed(replace(self._targets[0], opens=True, opener=run.job.id if run else ""))
            # Every block of one batch numbers its PER_CALL members alike, so that continuing repeats none.
            self._compiler = Compiler(engine, Calls(self._spec.key), repeatable=True)
            self._block = block.pop_all()
        return self

    def add(self, members: Any) -> None:
        if self._held is not None:
            self._held += _each(members)
        elif self._block:
            super().add(members)
        else:
            raise IdemError("A batch is filled inside its `with` block, or through current_job().batch")

    def _fill(self, members: list[Any]) -> str:
        with self:
            self.add(members)
        return self.job.id

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._held is not None and (workflow := replaying.get()):
            members, self._held = self._held, None
            if not error:
                self.job = Job(self._engine, workflow.adopt("Batch", self._spec.key, partial(self._fill, members)))
            return
        assert self._block
        block, self._block = self._block, None
        # After an error, the batch is not closed whether or not this goes through. The error matters more.
        with block, suppress(Exception) if error else nullcontext():
            self._feed(replace(self._targets[0], leaves=True, closes=not error))
