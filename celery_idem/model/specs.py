"""A request for a job or flow, complete enough to wait in the outbox or inside another flow."""

import enum
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from msgspec import Struct, field

from .limiters import Rules
from .rows import SECOND, Lane
from .stored import Stored, decoder

DEFAULT_TTL = 7 * 86400


class Kind(str, enum.Enum):
    TASK = "task"
    CHAIN = "chain"
    GROUP = "group"
    BATCH = "batch"
    RELAY = "relay"
    WORKFLOW = "workflow"
    PUBLICATION = "publication"

    @cached_property
    def task(self) -> str:
        return f"celery_idem.{self.value}"

    @cached_property
    def lane(self) -> str:
        return str(Lane(self.task))


class Sender(str, enum.Enum):
    FLOW = "flow"  # It never postpones a job.
    BULK = "bulk"
    CALL = "call"  # It is told if its key was revoked.
    WORKFLOW = "workflow"  # `.delay()` in a workflow. It is told too, but never postpones a job.


class Failure(Struct, frozen=True, array_like=True):
    """An exception, as it is stored."""

    type: str
    module: str
    message: str
    args: str = ""
    traceback: str = ""
    attributes: str = ""
    unmasked: str = ""  # For programs, if secrets were masked in `message`.

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"

    @classmethod
    def of(cls, kind: "type[BaseException]", message: str) -> "Failure":  # type: ignore[valid-type]
        return cls(kind.__name__, kind.__module__, message)  # type: ignore[attr-defined]

    def is_a(self, kind: Any) -> bool:
        return (self.type, self.module) == (kind.__name__, kind.__module__)


class LimitSpec(Stored):
    """A `Limit` for one value of its `per`."""

    id: str = ""  # Of its limiter.
    concurrency: int = 0
    interval: int = 0  # These three are as in Rules.
    lead: int = 0
    ordered: bool = False

    @property
    def rules(self) -> Rules:
        # Under a rate alone a second's worth of jobs may wait for a worker. More would only have to queue again.
        capacity = self.concurrency or (self.interval and -(-SECOND // self.interval))
        return Rules(capacity, self.interval, self.lead, int(self.ordered))


class JobSpec(Stored):
    id: str = ""  # For the run, if the call makes a new one. It tells a request delivered twice from two requests.
    key: str = ""
    scope: str | None = None  # Its tenant; "" for none, and None where scopes are not in use.
    unscoped: str = ""  # In a scope: the key that the call would have without one.
    numbered: bool = False  # Its key stands for one call, as with PER_CALL, and not for its arguments.
    kind: Kind = Kind.TASK
    lane: str = ""
    args: str = field(default="", name="a")  # [args, kwargs]; for a relay, Celery's request.
    names: tuple[str, ...] = field(default=(), name="n")  # Of the positional arguments.
    headers: str = ""
    announced: str = ""  # The id under which Celery's publish signals have told of this call.
    parent: str = ""
    ttl: float = DEFAULT_TTL
    fingerprint: str = ""  # The arguments behind an explicit idempotency key.
    fail_on_crash: bool = False
    attempts: int = 0  # Already used, by a call that continues an earlier one.
    limits: tuple[LimitSpec, ...] = ()
    delay: float = 0
    at: int = 0
    max_delay: float = 0  # With `debounce`, which is then the `delay`.
    made_at: int = 0  # With `ttl=0` and a `key`, where calls differ and the last one counts.
    sender: Sender = Sender.FLOW
    repeats_since: int = 0  # Its sender is a job that may have made the same call on an attempt since this time.
    second_try: bool = False  # As on Run.
    expires_in: float | None = None
    expires_at: int = 0
    outdates: str = ""  # A run whose success does not count, such as that of a job which sends its own key.
    error: Failure | None = None  # The request was refused where no caller could be told.
    stays_failed: bool = False  # No retry gets past that error, since the job would repeat another's work.
    steps: "tuple[JobSpec, ...]" = ()
    callbacks: "dict[str, JobSpec] | None" = None
    undo: "JobSpec | None" = None
    channel: str = ""  # Of a publication.
    # A `.s()` step is partial until it is given the result before it. Its `key` is only its share of the flow's.
    partial: bool = False
    key_text: str = ""  # What a partial step's key will be made from, if that does not depend on the result.
    given: str = ""
    given_identity: str = ""  # Stands for `given` in keys.

    def announced_calls(self) -> "Iterator[JobSpec]":
        if self.announced:
            yield self
        for inner in (*self.steps, *(self.callbacks or {}).values(), *([self.undo] if self.undo else ())):
            yield from inner.announced_calls()


load_spec: Callable[[str], JobSpec] = decoder(JobSpec)
load_specs: Callable[[str], tuple[JobSpec, ...]] = decoder(tuple[JobSpec, ...])
