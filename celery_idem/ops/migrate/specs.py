"""Converts requests: the steps and callbacks in flows, and the entries of the outbox."""

from ...machine.batch import Feed
from ...model.specs import Failure, JobSpec, Kind, LimitSpec
from ...model.stored import FORMAT, encode
from ...runtime.outbox import Entry
from . import format1
from .reader import Reader, past_id, request_id, run_id


def failure(old: format1.Failure | None) -> Failure | None:
    return Failure(*old) if old else None


def limits(gate: format1.Gate | None) -> tuple[LimitSpec, ...]:
    return (LimitSpec(id=gate[0], concurrency=gate[1], interval=gate[2]),) if gate else ()


def call(reader: Reader, old: format1.Call, args: str) -> JobSpec:
    """What an order and a record have in common. A task's arguments already include any result that it was given."""
    new = JobSpec(key=old.id, lane=old.lane, headers=old.headers, ttl=old.ttl, fingerprint=old.fingerprint)
    new.callbacks = {name: spec(reader, hook) for name, hook in old.hooks.items()} if old.hooks else None
    new.fail_on_crash, new.limits, new.names = old.fragile, limits(old.gate), old.names
    if old.lane in (Kind.CHAIN.lane, Kind.GROUP.lane):
        new.given, new.given_identity = args, old.identity
    else:
        new.args = args
    return new


def spec(reader: Reader, order: format1.Order) -> JobSpec:
    new = call(reader, order, order.args)
    new.id, new.kind, new.error = request_id(order.id, order.stamp), Kind(order.kind), failure(order.error)
    new.delay, new.at, new.expires_in, new.expires_at = order.delay, order.at, order.expires_in, order.expires_at
    new.partial, new.key_text = order.partial, order.key
    new.steps = tuple(spec(reader, step) for step in order.steps)
    new.undo = spec(reader, order.undo) if order.undo else None
    if order.outdates:  # A job has sent its own key.
        sender = reader.record(order.id)
        new.outdates = new.parent = (
            run_id(order.id) if sender and sender.run == order.outdates else past_id(order.outdates)
        )
    return new


def entry(reader: Reader, text: str) -> str:
    """One that cannot be read stays as it is, and its delivery then makes a failed job that shows it."""
    try:
        old = format1.decode(text, format1.Entry)
    except format1.UNREADABLE:
        return text
    reader.load(order.id for order in old.orders)
    specs = [spec(reader, order) for order in old.orders if not _is_delivered(reader, order)]
    return FORMAT + encode(Entry(specs=tuple(specs), feed=_feed(reader, old.feed) if old.feed else None))


def _is_delivered(reader: Reader, order: format1.Order) -> bool:
    """Its sender died before it could delete the entry."""
    job = reader.record(order.id)
    return bool(job and order.stamp and order.stamp in (job.run, job.stamp, job.again and job.again.stamp))


def _feed(reader: Reader, old: format1.Feed) -> Feed:
    feed = Feed(opens=old.opens, opener=run_id(old.opener), leaves=old.leaves, closes=old.closes, leased=old.leased)
    feed.adds = tuple(spec(reader, order) for order in old.adds)
    if old.batch.stamp:
        feed.block = spec(reader, old.batch)
    else:
        feed.batch = run_id(old.batch.id)
    return feed
