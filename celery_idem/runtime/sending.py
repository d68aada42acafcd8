"""The one way from a caller into the store: at once, or through the outbox when a transaction is open."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import NamedTuple

import msgspec
from celery.exceptions import SoftTimeLimitExceeded

from ..errors import (
    ConfigError,
    DamagedRecord,
    IdemError,
    InProgress,
    KeyConflict,
    StoreBusy,
    StoreRefused,
    StoreUnavailable,
)
from ..machine import batch, submit
from ..machine.batch import Feed
from ..machine.transaction import Transaction
from ..model import codec
from ..model.keys import as_id, digest, new_id
from ..model.rows import Lane
from ..model.specs import Failure, JobSpec, Kind
from ..model.stored import FORMAT, Stored, decode_marked, decoder, encode
from .background import log
from .closing import close
from .current import note_sender, running
from .eager import eagerly, propagate, run_here
from .engine import Engine, joined
from .guards import replaying

CHUNK = 500
CHUNK_BYTES = 2**21
CHUNK_SECONDS = 0.2  # What a slow source has given so far starts without waiting for a full chunk.


class Entry(Stored):
    """What waits in the outbox. Delivering one twice changes nothing."""

    specs: tuple[JobSpec, ...] = ()
    feed: Feed | None = None


class Receipt(NamedTuple):
    """What became of one spec."""

    id: str
    merged: bool = False
    in_outbox: Callable[[], bool] | None = None  # While it is, no run has the id.


def send(engine: Engine, specs: Sequence[JobSpec], here: bool = False) -> list[Receipt]:
    """Submit specs, all or none. With `here`, and in eager mode, their jobs run before this returns."""
    if workflow := replaying.get():
        if here:
            workflow.refuse("uses .apply(), which would run in its own worker. Call the task, or use .delay().")
        return [Receipt(id) for id in workflow.start(specs)]
    for spec in specs:
        spec.id = spec.id or new_id()
        note_sender(spec)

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
        except (KeyConflict, DamagedRecord, StoreRefused):
            close(engine, [call for spec in specs for call in spec.announced_calls()])
            raise
        except StoreBusy:  # Someone's open transaction has the key. The outbox waits for it, so the sender need not.
            if here:
                raise
        else:
            if eager and not here:
                propagate(engine, (receipt.id for receipt in receipts))
            return receipts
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


def chunks(specs: Iterable[JobSpec]) -> Iterator[list[JobSpec]]:
    """Orders in lots for one commit each. If the source raises, what it gave before is not lost."""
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
    return len(spec.args) + sum(200 + weight(step) for step in spec.steps)


def defer(engine: Engine, entry: Entry) -> Callable[[], bool]:
    if entry.feed and (run := running.get()):
        run.opened_batch = True  # A member's additions have to reach the batch before its own end does.
    return engine.transactions.defer(FORMAT + encode(entry), awaited=bool(entry.feed))


class Delivery:
    """One pass over entries of the outbox. One that has to wait holds up only those for the same jobs."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._held_up: set[str] = set()
        self.deadline = inf
        self.sent: list[str] = []  # Job ids.
        self.left: list[int] = []  # Entry ids.

    def deliver(self, id: int, text: str) -> bool:
        """Submit an entry. Returns whether it may be deleted."""
        entry = _read(text)
        touched = (
            [entry.feed.block.key if entry.feed.block else entry.feed.batch]
            if entry.feed
            else [spec.key for spec in entry.specs]
        )
        try:
            if self._held_up.isdisjoint(touched):
                self._submit(entry, text)
                return True
        except (StoreBusy, InProgress):
            pass  # A transaction has its key, or another producer its batch.
        except (StoreUnavailable, SoftTimeLimitExceeded):
            raise
        except Exception:
            log.exception("Entry %s of the outbox cannot be delivered, and stays there", id)
        self._held_up.update(touched)
        self.left.append(id)
        return False

    def _submit(self, entry: Entry, text: str) -> None:
        try:
            # An atomic job waits, as it would lose an attempt. Anyone else leaves the entry to a worker.
            ids = self._engine.transact(partial(_apply, entry=entry), wait=bool(joined.get())).value
        except (StoreUnavailable, InProgress, ConfigError):
            raise
        except IdemError as error:
            if isinstance(error, StoreRefused) and entry.specs:
                self._submit_apart(entry.specs)
                return
            # The sender cannot be told any more. The failed job holds the entry's members, or else its text.
            entry = _refused(text, error, entry.feed.adds if entry.feed else ())
            ids = self._engine.transact(partial(_apply, entry=entry), wait=False).value
        self.sent += ids
        run_here(ids)

    def _submit_apart(self, specs: Sequence[JobSpec]) -> None:
        """One call that the store refuses becomes a failed job, and takes none of the others with it."""
        for spec in specs:
            try:
                done = self._engine.transact(partial(_apply, entry=Entry(specs=(spec,))), wait=False)
            except StoreRefused as error:
                entry = Entry(specs=(_without_values(spec, error),))
                done = self._engine.transact(partial(_apply, entry=entry), wait=False)
            self.sent += done.value
            run_here(done.value)


def _without_values(spec: JobSpec, refusal: StoreRefused) -> JobSpec:
    """A job that fails at once in place of this one. Its key is its own, so the call can be sent again."""
    lane = spec.steps[0].lane if spec.kind is Kind.RELAY else spec.lane
    key, error = digest("refused", spec.id, spec.key), Failure.of(StoreRefused, str(refusal))
    return JobSpec(id=spec.id, key=key, lane=lane, args=codec.unavailable(refusal), parent=spec.parent, error=error)


def _read(text: str) -> Entry:
    try:
        return decode_marked(text, _decode)
    except (msgspec.DecodeError, RecursionError) as error:
        return _refused(text, DamagedRecord(f"An entry of the outbox cannot be read: {error}"), ())


def _refused(text: str, error: IdemError, members: tuple[JobSpec, ...]) -> Entry:
    key = digest("refused", text)
    spec = JobSpec(id=as_id(key), key=key, lane=Kind.GROUP.lane, kind=Kind.GROUP, steps=members)
    spec.error, spec.given = Failure.of(type(error), str(error)), "" if members else encode(text)
    return Entry(specs=(spec,))


def _apply(tx: Transaction, entry: Entry) -> list[str]:
    submit.prefetch(tx, entry.specs)
    if entry.feed:
        batch.feed(tx, entry.feed)
    return [submit.deliver(tx, spec) for spec in entry.specs]


_decode: Callable[[str], Entry] = decoder(Entry)
