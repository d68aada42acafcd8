"""`Batch`: a group that is filled as a stream."""

from collections.abc import Iterable
from contextlib import ExitStack, nullcontext, suppress
from types import TracebackType
from typing import Any

from celery import Celery
from msgspec.structs import replace

from ..errors import IdemError, InProgress
from ..machine import groups, runs
from ..machine.groups import Feed
from ..machine.txn import Txn
from ..model.keys import chosen_key, digest, nonce
from ..model.record import Kind, Lane, Order
from ..runtime.current import Calls, numbering, running
from ..runtime.direct import lease
from ..runtime.eager import eagerly
from ..runtime.engine import Engine
from ..runtime.recovery import reclaim_for_caller
from ..runtime.sending import Entry, chunks, defer, mark_own_key
from .flows import Compiler, Flow, app_of
from .job import Job


class OpenBatch:
    """A batch that can be added to. A running member gets one from `current_job().batch`."""

    def __init__(self, engine: Engine, order: Order) -> None:
        self._engine, self._order = engine, order
        self._compiler = Compiler(engine, numbering(), repeatable=True)
        self._run, self._token = running.get(), ""
        self.job: Job[Any] = Job(engine, order.id, sent=order)

    def add(self, members: Any) -> None:
        """Add a signature, a flow, or any iterable of them. They start at once; an iterable is much faster."""
        if isinstance(members, dict | Flow) or not isinstance(members, Iterable):
            members = [members]
        for chunk in chunks(map(self._compiler.order, members)):
            for order in chunk:
                mark_own_key(order)
            self._feed(Feed(self._order, adds=tuple(chunk)))

    def _feed(self, step: Feed) -> None:
        engine, run = self._engine, self._run

        def decide(tx: Txn) -> None:
            tx.new_work = bool(step.adds)
            if run:
                if not runs.holding(tx, run.job):
                    raise InProgress(f"{run.job} has lost its lease, so it can no longer change a batch")
                tx.check(run.job.id)
            groups.feed(tx, step, self._token)

        if engine.transactions.is_open():
            if step.opens:
                engine.transact(lambda tx: groups.openable(tx, step, ""))  # Refused now, the caller hears of it.
            in_outbox = defer(engine, Entry(feed=replace(step, leased=bool(self._token))))
            if step.opens:
                self.job = Job(engine, self._order.id, sent=self._order, in_outbox=in_outbox)
            return
        engine.transactions.flush()  # What this thread added in a transaction comes before a close.
        with eagerly(engine):
            engine.transact(decide)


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
        callbacks = {"on_success": on_success, "on_complete": on_complete, "on_failure": on_failure}
        run = running.get()
        engine = Engine.of(app or app_of(on_success or on_complete or on_failure) or (run and run.engine.app))
        hooks = Compiler(engine, numbering(), repeatable=True).hooks(**callbacks)
        if key is None:
            # In a job, this is the same on each attempt: the nth block with these callbacks.
            name = numbering()(digest("batch", *(name + hook.id for name, hook in (hooks or {}).items())))
        else:
            name = chosen_key(key, "a batch")
        order = Order(id=digest("batch", name), lane=str(Lane(Kind.BATCH.task)), kind=Kind.BATCH, hooks=hooks)
        super().__init__(engine, order)
        self._block: ExitStack | None = None

    def __enter__(self) -> "Batch":
        engine, run = self._engine, running.get()
        if self._block:
            raise InProgress("This batch is already open")
        self._order.stamp, self._run = nonce(), run
        if found := engine.read(self._order.id):
            reclaim_for_caller(engine, found)
        with ExitStack() as block:
            # In a transaction, the block reaches the store after the commit, under a lease named by its stamp.
            self._token = "" if engine.transactions.is_open() else block.enter_context(lease(engine))
            self._feed(Feed(self._order, opens=True, opener=run.job.id if run else ""))
            # Every block of one batch numbers its PER_CALL members alike, so that continuing repeats none.
            self._compiler = Compiler(engine, Calls(self._order.id), repeatable=True)
            self._block = block.pop_all()
        return self

    def add(self, members: Any) -> None:
        if not self._block:
            raise IdemError("A batch is filled inside its `with` block, or through current_job().batch")
        super().add(members)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._block
        block, self._block = self._block, None
        # After an error, the batch is not closed whether or not this goes through. The error matters more.
        with block, suppress(Exception) if error else nullcontext():
            self._feed(Feed(self._order, leaves=True, closes=not error))
