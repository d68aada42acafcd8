"""What is stored about a job. A field's name is part of the stored format."""

import enum
import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict, TypeVar

import msgspec
from msgspec import Struct, field
from msgspec.structs import astuple

from ..errors import DamagedRecord, OutcomeUnknown
from ..stores import NEVER, ZERO, Counts, Row

T = TypeVar("T")

FORMAT = "1"
SECOND = 1_000_000
FOREVER = -1  # As a `ttl` or `keep`.
DEFAULT_TTL = 7 * 86400

PENDING, STARTED, RETRY = "PENDING", "STARTED", "RETRY"
SUCCESS, FAILURE, REVOKED = "SUCCESS", "FAILURE", "REVOKED"


class Phase(str, enum.Enum):
    """Where a record is, which also says what its `due` means."""

    READY = "ready"  # In its lane, since `due`.
    LATER = "later"  # Joins its lane at `due`.
    BACKOFF = "backoff"  # The same after a failure; no duplicate cuts it short.
    HELD = "held"  # In a gate's line, since `due`.
    RUNNING = "running"  # Under a lease that ends at `due`.
    PARKED = "parked"  # A flow that waits for its members. It is advanced at `due`.
    SUCCEEDED = "succeeded"  # These three ended at `due`, and are pruned `keep` seconds later.
    FAILED = "failed"
    CANCELLED = "cancelled"
    UPKEEP = "upkeep"  # Not a job: a gate, or parts to delete. It is tended at `due`.
    FLAG = "flag"  # Not a job: a pause, or the sweepers' turn.


STATES = {
    Phase.READY: PENDING,
    Phase.LATER: PENDING,
    Phase.HELD: PENDING,
    Phase.BACKOFF: RETRY,
    Phase.RUNNING: STARTED,
    Phase.PARKED: STARTED,
    Phase.SUCCEEDED: SUCCESS,
    Phase.FAILED: FAILURE,
    Phase.CANCELLED: REVOKED,
}
WAITING = frozenset({Phase.READY, Phase.LATER, Phase.BACKOFF, Phase.HELD})
ENDED = frozenset({Phase.SUCCEEDED, Phase.FAILED, Phase.CANCELLED})
ENDINGS = {STATES[phase]: phase for phase in ENDED}


class Kind(str, enum.Enum):
    TASK = "task"
    CHAIN = "chain"  # Also a task that has replaced itself.
    GROUP = "group"
    BATCH = "batch"
    TAIL = "tail"  # Stands in for a member until the batches that it opened have ended.
    UNDO = "undo"  # Keeps a step's key closed while the step is undone.
    RELAY = "relay"  # Waits for a job, then sends one of Celery's own canvases on.
    AWAY = "away"  # A task that has replaced itself with plain Celery tasks.
    GATE = "gate"
    TRASH = "trash"

    @property
    def task(self) -> str:
        return f"celery_idem.{self.value}"


class Lane(NamedTuple):
    """One task, one routing and one set of time limits."""

    task: str
    queue: str = ""
    options: dict[str, Any] = {}

    def __str__(self) -> str:
        return json.dumps(self if self.options else self[:2], separators=(",", ":"), sort_keys=True)

    @staticmethod
    @lru_cache(4096)
    def parse(text: str) -> "Lane":
        return Lane(*json.loads(text))


class Shelf(NamedTuple):
    """The records that differ only in time. Filters and counts need nothing else, so there is no other index."""

    phase: Phase
    lane: str
    keep: int = 0
    error: str = ""

    @lru_cache(4096)  # noqa: B019
    def __str__(self) -> str:
        error = re.sub(r"[^\w.]", "_", self.error, flags=re.ASCII)[-80:]
        return f"{self.phase.value}|{self.keep or ''}|{error}|{self.lane}"

    @staticmethod
    @lru_cache(4096)
    def parse(text: str) -> "Shelf":
        """A shelf that this release does not know reads as a flag, which nothing lists or tends."""
        try:
            phase, keep, error, lane = text.split("|", 3)
            Lane.parse(lane)
            return Shelf(Phase(phase), lane, int(keep or 0), error)
        except (ValueError, TypeError):
            return Shelf(Phase.FLAG, str(Lane("unknown")))


class BatchStatus(TypedDict):
    id: str
    total: int
    succeeded: int
    failed: int
    cancelled: int
    closed: bool


class Failure(Struct, frozen=True, array_like=True):
    type: str
    module: str
    message: str
    args: str = ""
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"

    @classmethod
    def of(cls, kind: "type[BaseException]", message: str) -> "Failure":  # type: ignore[valid-type]
        return cls(kind.__name__, kind.__module__, message)  # type: ignore[attr-defined]

    def is_a(self, kind: Any) -> bool:
        return (self.type, self.module) == (kind.__name__, kind.__module__)


class Attempt(Struct, frozen=True, array_like=True):
    ended: int
    took: int  # Microseconds; 0 if the run was lost.
    worker: str
    error: Failure | None = None  # Its traceback is left out if the next attempt's is the same.


class Gate(Struct, frozen=True, array_like=True):
    id: str
    concurrency: int
    interval: int


class Waiter(Struct, frozen=True, array_like=True):
    """A flow's interest in a job, kept with the job so that both change together."""

    flow: str
    run: str
    kind: Kind
    name: str  # Of the flow's part for this member.
    position: int  # -1 for an undo, which is awaited but is not a member.
    state: str = ""  # What that part says now.
    next_run: bool = False
    stands_for: str = ""  # For a tail: the member's id.
    undoable: bool = False  # The flow is a chain with an undo for this step.


class Member(Struct, omit_defaults=True):
    """A flow's own copy of a member's outcome, which outlives the member."""

    state: str = field(name="s")
    job: str = field(name="j")
    task: str = field(default="", name="t")
    result: str = field(default="", name="v")
    run: str = field(default="", name="r")
    ended: int = field(default=0, name="e")
    identity: str = ""
    error: Failure | None = None
    tail: str = ""

    @property
    def awaited(self) -> str:
        """The id of the record whose end the flow waits for."""
        return self.tail or self.job

    def stand_in(self, own: "Record | None") -> "Record":
        """A record for the run that the flow saw, where the job's `own` is pruned or of another run."""
        lane = own.lane if own else str(Lane(self.task))
        return Record(id=self.job, lane=lane, phase=ENDINGS.get(self.state, Phase.READY), due=self.ended)


class Call(Struct, omit_defaults=True):
    """What an order and its record have in common."""

    args: str = field(default="", name="a")  # [args, kwargs]; for a flow, the result that it was given.
    names: tuple[str, ...] = field(default=(), name="n")
    headers: str = ""
    ttl: float = DEFAULT_TTL
    fingerprint: str = ""  # The arguments behind an explicit idempotency key.
    fragile: bool = False  # on_crash="fail"
    gate: Gate | None = None
    cause: str = ""  # For an undo: the run that it undoes.
    kind: Kind = Kind.TASK
    identity: str = ""  # Stands for `args` (in an ended record, for `result`) in keys.
    hooks: "dict[str, Order] | None" = None
    unbound: Failure | None = None  # Why it never got its first argument. It must not run without.


class Order(Call):
    """A request for a job or flow, complete enough to wait in an outbox or in another flow."""

    id: str = ""
    lane: str = ""  # Empty to refer to a record that exists.
    stamp: str = ""  # Tells a request that is delivered twice from two requests.
    delay: float = 0
    at: int = 0
    expires_in: float | None = None
    expires_at: int = 0
    outdates: str = ""  # A run whose success does not count: the job sent its own key.
    since: int = 0  # For an undo: a success before this time does not count.
    error: Failure | None = None  # The request was refused where no caller could be told.
    steps: "tuple[Order, ...]" = ()
    undo: "Order | None" = None
    partial: bool = False  # It waits for the previous result, and `id` is only its share of the flow's id.
    key: str = ""  # For a partial order: its key, if that does not depend on the result.


class Data(Call):
    run: str = field(default="", name="r")  # Random; new whenever the key starts afresh. Owns the parts.
    result: str = field(default="", name="v")
    history: tuple[Attempt, ...] = field(default=(), name="h")
    attempts: int = field(default=0, name="c")  # Used so far.
    sent: bool = field(default=False, name="s")  # Someone other than a flow wants it run.
    waiters: tuple[Waiter, ...] = field(default=(), name="w")
    stamp: str = ""  # Of the order that revived it.
    effect: str = ""  # Replaces `run` in the idempotency key.
    error: Failure | None = None
    crashes: int = 0
    expires: int = 0
    expired: bool = False
    revoked: bool = False
    again: Order | None = None  # One more run, after this one.
    sent_again: bool = False  # As `sent`, for that run.
    borrowed: int = 0  # A direct call runs it. The due time to go back to.
    undoer: Waiter | None = None  # The one chain that may undo it.
    owner: str = ""  # For trash: the run whose parts are to be deleted.
    batches: tuple[str, ...] = ()
    ticket: int = 0  # Its position in a gate's line.
    has_parts: bool = False
    # Flows.
    steps: tuple[Order, ...] = ()  # Empty if they are kept in parts.
    size: int = 0
    cursor: int = 0
    reached: int = 0  # How many steps have ever been sent.
    awaiting: bool = False  # The step at the cursor has been sent.
    fired: tuple[str, ...] = ()
    resuming: int | None = None  # The position up to which failed members have been sent again.
    forced: bool = False  # A person resumed it, so cancelled members run too.
    revoking: int = -1  # The position up to which members have been revoked.
    undos: tuple[int, ...] = ()
    shared: tuple[str, ...] = ()  # The runs of those steps on which someone else has relied.
    undoing: int | None = None  # Steps below this position remain to be undone.
    undone: bool = False
    restart: bool = False  # It was resumed while it was being undone.
    opening: str = ""  # The `with` block that a batch belongs to.
    closed: bool = False
    opener: str = ""
    # Gates.
    places: dict[str, int] | None = None  # Job id -> when its place lapses; 0 while it runs.
    next_start: int = 0


class Record(Data):
    """A row, decoded."""

    id: str = ""
    lane: str = ""
    phase: Phase = Phase.READY
    due: int = 0
    keep: int = 0
    token: str = ""
    version: str = ""
    counts: Counts = ZERO
    damaged: str = ""  # The row's data, if it could not be read. It is written back as it is.

    @classmethod
    def load(cls, row: Row) -> "Record":
        shelf = Shelf.parse(row.shelf)
        try:
            data, damaged = decode_marked(row.data, _decode), ""
        except (msgspec.DecodeError, RecursionError) as error:
            data = Data(error=Failure.of(DamagedRecord, f"Job {row.id} cannot be read: {error}"))
            damaged = row.data or " "
        place: tuple[Any, ...] = (row.id, shelf.lane, shelf.phase, row.due, shelf.keep, row.token, row.version)
        return cls(*astuple(data) + place + (row.counts, damaged))

    def dump(self) -> str:
        return self.damaged or FORMAT + encode(Data(*astuple(self)[:_DATA_FIELDS]))

    @property
    def shelf(self) -> str:
        error = self.error.type if self.error and self.phase is Phase.FAILED else ""
        return str(Shelf(self.phase, self.lane, self.keep if self.phase in ENDED else 0, error))

    @property
    def task(self) -> str:
        return Lane.parse(self.lane).task

    @property
    def state(self) -> str:
        return STATES.get(self.phase, PENDING)

    @property
    def time(self) -> int:
        return self.due % NEVER

    @property
    def busy(self) -> bool:
        return self.phase is Phase.RUNNING or bool(self.counts.open)

    @property
    def unknown(self) -> bool:
        """It failed, and only a person may run it again."""
        own = self.phase is Phase.FAILED and self.kind is Kind.TASK
        return own and self.error is not None and self.error.is_a(OutcomeUnknown)

    @property
    def status(self) -> BatchStatus:
        counts = self.counts
        return BatchStatus(
            id=self.id,
            total=self.size,
            succeeded=counts.succeeded,
            failed=counts.failed,
            cancelled=counts.cancelled,
            closed=self.closed or self.kind is not Kind.BATCH,
        )

    def __str__(self) -> str:
        return f"{self.task}[{self.id}]"


def check_state(state: str | None) -> None:
    if state not in (None, *STATES.values()):
        raise ValueError(f"{state!r} is not a state; there are {', '.join(dict.fromkeys(STATES.values()))}")


def decode_marked(text: str, decode: Callable[[str], T]) -> T:
    """Read text that starts with the number of its format."""
    if not text.startswith(FORMAT + "{"):
        raise msgspec.DecodeError(f"its format is not {FORMAT}, so a newer release may have written it")
    return decode(text[1:])


def encode(value: object) -> str:
    return _encode(value).decode()


_DATA_FIELDS = len(Data.__struct_fields__)
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Data).decode
load_member = msgspec.json.Decoder(Member).decode
load_orders = msgspec.json.Decoder(tuple[Order, ...]).decode
