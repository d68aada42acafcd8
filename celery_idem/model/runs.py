"""A run is one go at the work that a key names. Each kind of run is a type."""

import enum
from typing import ClassVar, TypedDict

from msgspec import Struct, field

from ..errors import OutcomeUnknown
from .codec import SECRET
from .interests import Interest, Member
from .rows import ENDED, NEVER, REVOKED, STATES, SUCCESS, ZERO, Counts, Lane, Phase, index_name
from .specs import DEFAULT_TTL, Failure, JobSpec, Kind, LimitSpec
from .stored import Stored


class Record(Stored, tag_field="is"):
    """A row, decoded. These fields are the row's own columns, and those of subclasses are its data."""

    id: str = ""
    lane: str = ""
    phase: Phase = Phase.READY
    due: int = 0
    token: str = ""
    version: str = ""
    counts: Counts = ZERO

    @property
    def index(self) -> str:
        return index_name(self.phase, self.lane, 0, "")

    @property
    def task(self) -> str:
        return Lane.parse(self.lane).task

    def __str__(self) -> str:
        return f"{self.task}[{self.id}]"


class Mode(str, enum.Enum):
    """What a run was last asked to do. A request becomes its past tense once the run has begun to carry it out."""

    RUN = "run"
    RESUME = "resume"  # Send the failed members again.
    RETRY = "retry"  # A person asks, so send the revoked members again too.
    REVOKE = "revoke"
    RESUMED = "resumed"
    RETRIED = "retried"
    REVOKED = "revoked"


class Attempt(Struct, frozen=True, array_like=True, omit_defaults=True):
    ended: int
    took: int  # 0 if its process was lost.
    worker: str
    error: Failure | None = None  # Its traceback is left out if the next attempt's is the same.


class Run(Record):
    kind: ClassVar[Kind]

    keep: int = 0  # These three are columns too.
    started: int = 0
    current: bool = False  # Its key points at it.

    key: str = ""
    scope: str | None = None  # As on JobSpec.
    next: str = ""  # The key's next run, which waits while this one is current, and has superseded it afterwards.
    after: str = ""  # For a next run: the one that it waits for.
    origin: str = ""  # Replaces the id as `seed`, in a run that was converted from an earlier format.
    sent_at: int = field(default=0, name="t")
    due_at: int = 0  # When the countdown, or the run before it, that put off its first attempt was over.
    parent: str = field(default="", name="p")
    stamp: str = ""  # The id of the request that last revived it.
    fingerprint: str = ""
    headers: str = ""
    announced: bool = False  # By Celery's publish signals: the run itself, or calls that are part of it.
    ttl: float = DEFAULT_TTL
    given: str = ""  # The result of the step before it, if it takes one.
    unbound: Failure | None = None  # Why it must not run, such as that it could not take that result.
    mode: Mode = Mode.RUN
    delay: float = 0  # The countdown of the call that set its time.
    second_try: bool = False  # It repeats a step that was undone, or was sent by a job that does.

    sent: bool = field(default=True, name="s")  # Someone wants it who will never withdraw, as a sender does not.
    interests: tuple[Interest, ...] = field(default=(), name="i")  # The first few. Any others are parts.

    result: str = field(default="", name="v")
    identity: str = ""  # Stands for `result` in keys.
    error: Failure | None = None
    frees_key: bool = False  # It was revoked or has expired, but the next call may run.
    retired: bool = False  # No person has revoked it, but a flow that has gone on without it.
    afresh: bool = False  # A person has freed its key, or its flow's, so the next run makes new PER_CALL calls.
    history: tuple[Attempt, ...] = field(default=(), name="h")
    attempts: int = field(default=0, name="c")  # Used since it was last revived.
    crashes: int = 0
    has_parts: bool = False

    @property
    def index(self) -> str:
        if self.phase not in ENDED:
            return index_name(self.phase, self.lane, 0, "")
        error = self.error.type if self.error and self.phase is Phase.FAILED else ""
        return index_name(self.phase, self.lane, self.keep, error)

    @property
    def seed(self) -> str:
        """What the keys that depend on this very run are made from."""
        return self.origin or self.id

    @property
    def state(self) -> str:
        return STATES.get(self.phase) or (REVOKED if self.error else SUCCESS)

    @property
    def time(self) -> int:
        return self.due % NEVER

    @property
    def ended(self) -> bool:
        return self.phase in ENDED

    @property
    def succeeded(self) -> bool:
        return self.state == SUCCESS

    @property
    def superseded(self) -> bool:
        return bool(self.next) and not self.current

    @property
    def revoked(self) -> bool:
        return self.mode in (Mode.REVOKE, Mode.REVOKED)

    @property
    def forced(self) -> bool:
        return self.mode in (Mode.RETRY, Mode.RETRIED)

    @property
    def busy(self) -> bool:
        return self.phase is Phase.RUNNING or bool(self.counts.open)

    @property
    def has_members(self) -> bool:
        """It waits for other jobs, instead of running a body."""
        return True

    @property
    def unknown(self) -> bool:
        """It failed, and only a person may run it again."""
        own = self.phase is Phase.FAILED and not self.has_members
        return own and self.error is not None and self.error.is_a(OutcomeUnknown)

    @property
    def being_undone(self) -> bool:
        return False


class Task(Run, tag="task"):
    kind = Kind.TASK

    args: str = field(default="", name="a")
    names: tuple[str, ...] = field(default=(), name="n")
    effect: str = ""  # Replaces `seed` in the idempotency key for outside services.
    fail_on_crash: bool = False
    limits: tuple[LimitSpec, ...] = ()
    places: tuple[LimitSpec, ...] = ()  # The limits under which it has a place, or is queued for one.
    eta: int = 0  # The time that it last had to wait for.
    expires: int = 0
    requeued: bool = False  # Its last attempt raised `Reject(requeue=True)`.
    calls: str = ""  # Replaces `seed` in its PER_CALL calls' keys, if a flow has sent it in a revoked run's place.
    fresh_starts: int = 0  # How often the matching of its PER_CALL calls has begun anew.
    saved_cursor: str = ""
    progress: tuple[int | float, int | float | None] | None = None  # Done, and the total.
    info: str = ""  # What the running attempt has given to `update_state()`.
    canvas: str = ""  # What its body changed of Celery's canvas, as with `self.request.chain = None`.
    deadline: int = 0  # With `debounce`: when it starts however many calls follow.
    made_at: int = 0  # As on JobSpec.
    retries: dict[str, int] = {}  # The attempts that each retry policy has used.
    borrowed: int = 0  # A direct call runs it. The due time to go back to.
    batches: tuple[str, ...] = ()  # Those that its body has opened.
    undo_call: str = ""  # The undo that was written for these very arguments.
    undo: str = ""  # The run that undoes this one.
    undone: bool = False  # That run has succeeded.
    undoes: str = ""

    @property
    def has_members(self) -> bool:
        return False

    @property
    def being_undone(self) -> bool:
        return bool(self.undo) and not self.undone

    @property
    def takes_secret(self) -> bool:
        """Its first argument is a result that holds a secret."""
        return SECRET in (self.given or self.args)

    @property
    def skipped(self) -> int:
        """The calls that its remembered success has answered. They are counted where a flow counts its members."""
        return 0 if self.has_members else self.counts.succeeded


class Replaced(Task, tag="replaced"):
    """A task whose body has called `self.replace()`."""

    step: str = ""  # The replacement's spec. Empty if it has plain Celery tasks, which only a message reports on.

    @property
    def has_members(self) -> bool:
        return True


class Damaged(Task, tag="damaged"):
    """A row whose data this release cannot read. It is written back as it is."""

    text: str = ""


class Relay(Run, tag="relay"):
    """Waits for the job behind one of Celery's own messages, then sends that message's canvas on."""

    kind = Kind.RELAY

    request: str = ""
    step: str = ""


class BatchStatus(TypedDict):
    id: str
    total: int
    succeeded: int
    failed: int
    cancelled: int
    closed: bool


class Flow(Run):
    steps: tuple[JobSpec, ...] = ()  # Empty if they are kept in parts.
    size: int = 0
    reached: int = 0  # How many members have ever been sent.
    given_identity: str = ""
    callbacks: dict[str, JobSpec] | None = None
    fired: tuple[str, ...] = ()

    @property
    def status(self) -> BatchStatus:
        counts, closed = self.counts, not isinstance(self, Batch) or self.closed
        return BatchStatus(
            id=self.id,
            total=counts.members if isinstance(self, Batch) else self.size,
            succeeded=counts.succeeded,
            failed=counts.failed,
            cancelled=counts.cancelled,
            closed=closed,
        )


class Chain(Flow, tag="chain"):
    kind = Kind.CHAIN

    cursor: int = 0  # The steps below this position have been sent, and have not been gone back over.
    undos: tuple[int, ...] = ()  # The positions of the steps that have an undo.
    cause: Failure | None = None  # Why it is going backwards.


class Group(Flow, tag="group"):
    kind = Kind.GROUP

    cursor: int | None = None  # While it carries out a request: the position of the last member that it has seen to.


class Batch(Group, tag="batch"):
    kind = Kind.BATCH

    block: str = ""  # The `with` block that fills it.
    closed: bool = False
    opener: str = ""  # The job in which that block runs.


class BatchWait(Group, tag="batch_wait"):
    """Stands in for a member that has succeeded, until the batches that it opened have ended."""

    member: Member = field(default_factory=Member)
    batches: tuple[str, ...] = ()
