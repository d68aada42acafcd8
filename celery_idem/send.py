"""The one way from a caller into the store: at once, or through the outbox when a transaction is open."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .engine import Engine
from .errors import DamagedRecord, IdemError, StoreBusy, StoreUnavailable
from .job import Job
from .keys import digest, nonce
from .machine import groups, jobs, members
from .machine.txn import Txn
from .record import FORMAT, Failure, Kind, Lane, Order, encode
from .worker.current import running
from .worker.eager import eagerly

CHUNK = 500
CHUNK_BYTES = 2**21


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

    if here or not engine.transactions.is_open():
        try:
            with eagerly(engine, here, orders):
                merged = engine.transact(submit, wait=here).value
            return Receipt(merged, len(orders) - len(merged))
        except StoreBusy:
            pass  # Someone's open transaction has the key. The outbox waits for it, so the sender need not.
    return Receipt((), len(orders), defer(engine, Entry(orders)))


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
    size = 0
    try:
        for order in orders:
            chunk.append(order)
            size += weight(order)
            if len(chunk) >= CHUNK or size >= CHUNK_BYTES:
                full, chunk, size = chunk, [], 0
                yield full
    except Exception:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk


def weight(order: Order) -> int:
    return len(order.args) + sum(200 + weight(step) for step in order.steps)


def defer(engine: Engine, entry: Entry) -> Callable[[], bool]:
    return engine.transactions.defer(FORMAT + encode(entry))


def deliver(engine: Engine, text: str) -> None:
    """Submit an entry of the outbox. Its sender is gone, so what is refused becomes a failed job."""

    def apply(tx: Txn) -> None:
        tx.load((order.id for order in entry.orders), guess=True)
        for order in entry.orders:
            members.deliver(tx, order)
        if entry.feed:
            groups.feed(tx, entry.feed)

    entry = Entry()
    try:
        if not text.startswith(FORMAT):
            raise DamagedRecord("An entry of the outbox is damaged, or from a newer release")
        entry = _decode(text[1:])
        with eagerly(engine, False, entry.orders):
            engine.transact(apply, wait=False)
    except StoreUnavailable:
        raise
    except (IdemError, msgspec.DecodeError) as error:
        # The failed job holds the entry's members, or else its text, so that nothing is lost.
        refused = Order(id=digest("refused", text), lane=str(Lane(Kind.GROUP.task)), kind=Kind.GROUP)
        refused.steps, refused.args = (entry.feed.adds, "") if entry.feed else ((), encode(text))
        failure = Failure.of(type(error), str(error))
        engine.transact(lambda tx: jobs.submit(tx, replace(refused, error=failure, stamp=refused.id)))


_decode = msgspec.json.Decoder(Entry).decode
