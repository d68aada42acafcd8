"""The one way from a caller into the store: at once, or through the outbox when a transaction is open."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple

import msgspec
from celery.exceptions import SoftTimeLimitExceeded
from msgspec import Struct
from msgspec.structs import replace

from ..api.job import Job
from ..errors import ConfigError, DamagedRecord, IdemError, InProgress, StoreBusy, StoreUnavailable
from ..machine import groups, jobs, members
from ..machine.txn import Txn
from ..model.keys import digest, nonce
from ..model.record import FORMAT, Failure, Kind, Lane, Order, decode_marked, encode
from .background import log
from .current import running
from .eager import eagerly, propagate
from .engine import Engine, joined, local_jobs

CHUNK = 500
CHUNK_BYTES = 2**21
CHUNK_SECONDS = 0.2  # What a slow source has given so far starts without waiting for a full chunk.


class Entry(Struct, omit_defaults=True):
    """What waits in the outbox. Delivering one twice changes nothing."""

    orders: Sequence[Order] = ()
    feed: groups.Feed | None = None


class Receipt(NamedTuple):
    merged: Collection[str] = ()
    new: int = 0
    in_outbox: Callable[[], bool] | None = None

    def job(self, engine: Engine, order: Order) -> Job[Any]:
        job: Job[Any] = Job(engine, order.id, sent=order, in_outbox=self.in_outbox)
        job.duplicate = order.id in self.merged
        return job


def send(engine: Engine, orders: Sequence[Order], here: bool = False) -> Receipt:
    """Submit orders, all or none. With `here`, and in eager mode, their jobs run before this returns."""
    for order in orders:
        order.stamp = order.stamp or nonce()
        mark_own_key(order)

    def submit(tx: Txn) -> list[str]:
        tx.new_work = True
        tx.load((order.id for order in orders), guess=True)
        return [order.id for order in orders if jobs.submit(tx, order)[1]]

    if here and engine.transactions.is_open():
        _refuse_to_apply(engine, orders)
    if here or not engine.transactions.is_open():
        try:
            with eagerly(engine, here, orders) as eager:
                merged = engine.transact(submit, wait=here).value
        except StoreBusy:  # Someone's open transaction has the key. The outbox waits for it, so the sender need not.
            if here:
                raise
        else:
            if eager and not here:
                propagate(engine, (order.id for order in orders))
            return Receipt(merged, len(orders) - len(merged))
    return Receipt((), len(orders), defer(engine, Entry(orders)))


def _refuse_to_apply(engine: Engine, orders: Sequence[Order]) -> None:
    """As for a direct call. In eager mode it is allowed, since Celery's own canvases then go through `.apply()`."""
    for order in orders:
        name = Lane.parse(order.lane).task
        if not engine.app.conf.task_always_eager or (order.kind is Kind.TASK and engine.plans[name].task.atomic):
            raise RuntimeError(
                f"{name} was applied inside a transaction, whose rollback would not undo it. "
                "Apply it outside, send it with .delay(), or call an atomic=True task directly."
            )
        _refuse_to_apply(engine, order.steps)


def mark_own_key(order: Order) -> None:
    """A job that sends its own key is asking for one more run."""
    if run := running.get():
        if order.id == run.job.id:
            order.outdates = run.job.run
        for step in order.steps:
            mark_own_key(step)


def chunks(orders: Iterable[Order]) -> Iterator[list[Order]]:
    """Orders in lots for one commit each. If the source raises, what it gave before is not lost."""
    chunk: list[Order] = []
    size, began = 0, monotonic()
    try:
        for order in orders:
            chunk.append(order)
            size += weight(order)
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


def weight(order: Order) -> int:
    return len(order.args) + sum(200 + weight(step) for step in order.steps)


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
        touched = [entry.feed.batch.id] if entry.feed else [order.id for order in entry.orders]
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
            # An atomic job waits, as it would lose an attempt. Anyone else leaves the entry to the relay.
            self._engine.transact(partial(_apply, entry=entry), wait=bool(joined.get()))
        except (StoreUnavailable, InProgress, ConfigError):
            raise
        except IdemError as error:
            # The sender cannot be told any more. The failed job holds the entry's members, or else its text.
            entry = _refused(text, error, entry.feed.adds if entry.feed else ())
            self._engine.transact(partial(_apply, entry=entry), wait=False)
        ids = [order.id for order in entry.orders]
        self.sent += ids
        if (local := local_jobs.get()) is not None:
            local += ids


def _read(text: str) -> Entry:
    try:
        return decode_marked(text, _decode)
    except (msgspec.DecodeError, RecursionError) as error:
        return _refused(text, DamagedRecord(f"An entry of the outbox cannot be read: {error}"), ())


def _refused(text: str, error: IdemError, members: tuple[Order, ...]) -> Entry:
    order = Order(id=digest("refused", text), lane=str(Lane(Kind.GROUP.task)), kind=Kind.GROUP, steps=members)
    failure = Failure.of(type(error), str(error))
    return Entry([replace(order, args="" if members else encode(text), error=failure, stamp=order.id[:16])])


def _apply(tx: Txn, entry: Entry) -> None:
    tx.load((order.id for order in entry.orders), guess=True)
    for order in entry.orders:
        members.deliver(tx, order)
    if entry.feed:
        groups.feed(tx, entry.feed)


_decode = msgspec.json.Decoder(Entry).decode
