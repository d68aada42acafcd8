"""The records of format 1, as its last release wrote them. These types are frozen, and share nothing with today's."""

from typing import Literal, TypeVar

import msgspec
from msgspec import Struct, field

from ...stores.format1 import OldRow

T = TypeVar("T")
STASHED = "@"  # The value is in a part.
GROUP_PAGE = 250  # Steps in one part. A chain has one.
Failure = tuple[str, ...]  # Its type, module, message, arguments and traceback.
Gate = tuple[str, int, int]  # A limit's id, concurrency and interval.
Kind = Literal["task", "chain", "group", "batch", "tail", "undo", "relay", "away", "gate", "trash"]
UNREADABLE = (msgspec.DecodeError, RecursionError)


class Attempt(Struct, array_like=True):
    ended: int
    took: int
    worker: str
    error: Failure | None = None


class Waiter(Struct, array_like=True):
    """A flow's wish for a job."""

    flow: str
    run: str  # Of the flow.
    kind: Kind
    name: str  # Of the flow's part for this member.
    position: int  # -1 for an undo.
    state: str = ""  # What that part is tagged with. An undo that has ended has no tag.
    next_run: bool = False
    stands_for: str = ""  # On a tail: the member's id.
    undoable: bool = False


class Member(Struct):
    state: str = field(name="s")
    job: str = field(name="j")
    task: str = field(default="", name="t")
    result: str = field(default="", name="v")
    run: str = field(default="", name="r")  # Known only once it has ended.
    ended: int = field(default=0, name="e")
    identity: str = ""
    error: Failure | None = None
    tail: str = ""  # The record that stands in for it until the batches that it opened have ended.


class Call(Struct):
    args: str = field(default="", name="a")  # For a flow, the result that it was given.
    names: tuple[str, ...] = field(default=(), name="n")
    headers: str = ""
    ttl: float = 7 * 86400
    fingerprint: str = ""
    fragile: bool = False
    gate: Gate | None = None
    cause: str = ""  # For an undo or a tail: the run of the step.
    kind: Kind = "task"
    identity: str = ""  # Stands for `args` in keys, and after a success for `result`.
    hooks: "dict[str, Order] | None" = None
    unbound: Failure | None = None
    id: str = ""  # What is now called the key.
    lane: str = ""
    stamp: str = ""
    error: Failure | None = None
    steps: "tuple[Order, ...]" = ()


class Order(Call):
    delay: float = 0
    at: int = 0
    expires_in: float | None = None
    expires_at: int = 0
    outdates: str = ""
    since: int = 0
    undo: "Order | None" = None
    partial: bool = False
    key: str = ""


class Record(Call):
    """A key, its latest run, the next one and all who wait for either. `kind` says which fields are in use."""

    run: str = field(default="", name="r")  # New whenever the key starts afresh. It owns the parts.
    result: str = field(default="", name="v")
    history: tuple[Attempt, ...] = field(default=(), name="h")
    attempts: int = field(default=0, name="c")
    sent: bool = field(default=False, name="s")
    waiters: tuple[Waiter, ...] = field(default=(), name="w")
    effect: str = ""
    crashes: int = 0
    expires: int = 0
    expired: bool = False
    revoked: bool = False
    again: Order | None = None
    sent_again: bool = False
    borrowed: int = 0
    undoer: Waiter | None = None  # The one chain that may undo it.
    owner: str = ""
    batches: tuple[str, ...] = ()
    ticket: int = 0
    size: int = 0
    cursor: int = 0
    reached: int = 0
    awaiting: bool = False  # The step at the cursor has been sent.
    fired: tuple[str, ...] = ()
    resuming: int | None = None  # The position up to which failed members have been sent again.
    forced: bool = False
    revoking: int = -1
    undos: tuple[int, ...] = ()
    shared: tuple[str, ...] = ()  # The runs of those steps on which someone else has relied.
    undoing: int | None = None  # Steps below this position remain to be undone.
    undone: bool = False
    restart: bool = False  # It was resumed while it was being undone.
    opening: str = ""
    closed: bool = False
    opener: str = ""
    places: dict[str, int] | None = None
    next_start: int = 0
    # These come from the row's columns.
    phase: str = ""
    due: int = 0
    keep: int = 0
    token: str = ""
    counts: tuple[int, ...] = ()
    damaged: str = ""  # The row's data, if it cannot be read.


class Feed(Struct):
    batch: Order
    opens: bool = False
    opener: str = ""
    adds: tuple[Order, ...] = ()
    leaves: bool = False
    closes: bool = False
    leased: bool = False


class Entry(Struct):
    orders: tuple[Order, ...] = ()
    feed: Feed | None = None


def decode(text: str, kind: type[T]) -> T:
    """Read a row's data or an entry of the outbox, which start with the number of their format."""
    if not text.startswith("1{"):
        raise msgspec.DecodeError("its format is not 1")
    return msgspec.json.decode(text[1:], type=kind)


def load(row: OldRow) -> Record:
    try:
        record = decode(row.data, Record)
    except UNREADABLE:
        record = Record(damaged=row.data or " ")
    try:
        phase, keep, _, lane = row.shelf.split("|", 3)
        msgspec.json.decode(lane, type=tuple[str, str] if lane.endswith('"]') else tuple[str, str, dict[str, object]])
        record.phase, record.keep, record.lane = phase, int(keep or 0), lane
    except (ValueError, *UNREADABLE):
        record.damaged = row.data or " "
    record.id, record.due, record.token, record.counts = row.id, row.due, row.token, row.counts
    return record


def load_member(text: str) -> Member | None:
    try:
        return msgspec.json.decode(text, type=Member)
    except UNREADABLE:
        return None
