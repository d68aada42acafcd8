"""The one way from a caller into the store: at once, or through the outbox when a transaction is open."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from ..errors import Cancelled, DamagedRecord, KeyConflict, StoreBusy, StoreRefused, StoreUnavailable
from ..machine import submit
from ..machine.transaction import Transaction
from ..model.keys import new_id
from ..model.rows import Lane
from ..model.specs import JobSpec, Kind, Sender
from .closing import close
from .current import note_sender
from .eager import eagerly, propagate, run_here
from .engine import Engine
from .guards import replaying
from .outbox import Entry, defer, has_action

CHUNK = 500
CHUNK_BYTES = 2**21
CHUNK_SECONDS = 0.2  # What a slow source has given so far starts without waiting for a full chunk.


class Receipt(NamedTuple):
    """What became of one spec."""

    id: str
    merged: bool = False
    in_outbox: Callable[[], bool] | None = None  # While it is, no run has the id.


def send(engine: Engine, specs: Sequence[JobSpec], here: bool = False, bulk: bool = False) -> list[Receipt]:
    """Submit specs, all or none. With `here`, and in eager mode, their jobs run before this returns."""
    if workflow := replaying.get():
        if here:
            workflow.refuse("uses .apply(), which would run in its own worker. Call the task, or use .delay().")
        return [Receipt(id) for id in workflow.start(specs, bulk)]
    for spec in specs:
        spec.id = spec.id or new_id()
        spec.sender = Sender.BULK if bulk or spec.kind is Kind.RELAY else Sender.CALL
        note_sender(spec)
        if spec.ttl == 0:
            _note_time(engine, spec.steps[0] if spec.kind is Kind.RELAY else spec)

    def decide(tx: Transaction) -> list[Receipt]:
        tx.new_work = True
        submit.prefetch(tx, specs)
        return [Receipt(run.id, merged) for run, merged in (submit.request(tx, spec) for spec in specs)]

    in_transaction = engine.transactions.is_open()
    if here and in_transaction:
        _refuse_to_apply(engine, specs)
    if here or not in_transaction:
        try:
            with eagerly(engine, here) as eager:
                # In the outbox, a call to an ordered line could be overtaken by this sender's next one.
                wait = here or any(limit.ordered for spec in specs for limit in spec.limits)
                receipts = engine.transact(decide, wait=wait).value
                if eager:
                    run_here([receipt.id for receipt in receipts])
        except (Cancelled, KeyConflict, DamagedRecord, StoreRefused):
            close(engine, [call for spec in specs for call in spec.announced_calls()])
            raise
        except StoreBusy:  # Someone's open transaction has the key. The outbox waits for it, so the sender need not.
            if here:
                raise
        else:
            if eager and not here:
                propagate(engine, (receipt.id for receipt in receipts))
            return receipts
    if in_transaction:
        _refuse_conflicts(engine, specs)
    in_outbox = defer(engine, Entry(specs=tuple(specs)))
    return [Receipt(spec.id, False, in_outbox) for spec in specs]


def _refuse_to_apply(engine: Engine, specs: Sequence[JobSpec]) -> None:
    """As for a direct call. In eager mode it is allowed, since Celery's own canvases then go through `.apply()`."""
    for spec in specs:
        name = Lane.parse(spec.lane).task
        if not engine.app.conf.task_always_eager or (spec.kind is Kind.TASK and engine.configs[name].task.atomic):
            raise RuntimeError(
                f"{name} was applied inside a transaction, whose rollback would not undo it. "
                "Apply it outside, send it with .delay(), or call an atomic=True task directly."
            )
        _refuse_to_apply(engine, spec.steps)


def _note_time(engine: Engine, spec: JobSpec) -> None:
    if spec.kind is Kind.TASK and engine.configs[Lane.parse(spec.lane).task].task.key:
        with suppress(StoreUnavailable):  # The outbox works without the store, and keeps its own order.
            spec.made_at = engine.clock.now()


def chunks(specs: Iterable[JobSpec]) -> Iterator[list[JobSpec]]:
    """Specs in lots for one commit each. If the source raises, what it gave before is not lost."""
    chunk: list[JobSpec] = []
    size, began = 0, monotonic()
    try:
        for spec in specs:
            chunk.append(spec)
            size += weight(spec)
            if len(chunk) >= CHUNK or size >= CHUNK_BYTES or monotonic() - began > CHUNK_SECONDS:
                full, chunk, size = chunk, [], 0
                yield full
                began = monotonic()
    except Exception:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def weight(spec: JobSpec) -> int:
    return len(spec.args) + 200 * len(spec.steps) + sum(map(weight, spec.steps))


def _refuse_conflicts(engine: Engine, specs: Sequence[JobSpec]) -> None:
    """After the commit, nobody could be told that an `idempotency_key` stands for other work."""
    for spec in specs:
        if spec.fingerprint and spec.kind is not Kind.RELAY:
            try:
                engine.preview(partial(_check, spec=spec))
            except StoreUnavailable:
                return  # The outbox works without the store, and a conflict then becomes a failed job.
            except KeyConflict:
                if not has_action(engine, spec.key):  # It may have been forgotten or freed just now.
                    raise


def _check(tx: Transaction, spec: JobSpec) -> None:
    submit.state_of(tx, submit.latest(tx, spec.key), spec)
