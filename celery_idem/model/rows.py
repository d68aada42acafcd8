"""What a store keeps, as far as it can see: rows, each in one index and ordered by time."""

import enum
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

SECOND = 1_000_000  # Times are microseconds on the store's clock.
NEVER = 4 * 10**15  # Added to a row's `due` while only another job's end can move it on.
FOREVER = -1  # As a `ttl` or `keep`.

PENDING, STARTED, RETRY = "PENDING", "STARTED", "RETRY"
SUCCESS, FAILURE, REVOKED = "SUCCESS", "FAILURE", "REVOKED"
MEMBER_STATES = (PENDING, SUCCESS, FAILURE, REVOKED)  # In the order of Counts.


class Phase(str, enum.Enum):
    """Where a row is, which also says what its `due` means."""

    READY = "ready"  # In its lane, since `due`.
    LATER = "later"  # Joins its lane at `due`.
    BACKOFF = "backoff"  # The same after a failure; no duplicate cuts it short.
    HELD = "held"  # In a limiter's queue, since `due`.
    NEXT = "next"  # Waits for the run before it under its key, and then until `due`.
    RUNNING = "running"  # Under a lease that ends at `due`.
    PARKED = "parked"  # Waits for its members. It is advanced at `due`.
    SUCCEEDED = "succeeded"  # These four ended at `due`, and are pruned `keep` seconds later.
    FAILED = "failed"
    CANCELLED = "cancelled"
    FORGOTTEN = "forgotten"  # Hidden from users, and kept only because a flow still refers to it.
    UPKEEP = "upkeep"  # Not a job: housekeeping that is advanced at `due`.
    FLAG = "flag"  # Not a job, and never due.


STATES = {
    Phase.READY: PENDING,
    Phase.LATER: PENDING,
    Phase.HELD: PENDING,
    Phase.NEXT: PENDING,
    Phase.BACKOFF: RETRY,
    Phase.RUNNING: STARTED,
    Phase.PARKED: STARTED,
    Phase.SUCCEEDED: SUCCESS,
    Phase.FAILED: FAILURE,
    Phase.CANCELLED: REVOKED,
}
ENDINGS = {SUCCESS: Phase.SUCCEEDED, FAILURE: Phase.FAILED, REVOKED: Phase.CANCELLED}
ENDED = frozenset({*ENDINGS.values(), Phase.FORGOTTEN})
# What a sweeper looks at on every turn. PostgreSQL has an index whose condition lists them in this order.
ACTIVE = (Phase.READY, Phase.LATER, Phase.BACKOFF, Phase.RUNNING, Phase.PARKED, Phase.UPKEEP)
WAITING = frozenset({Phase.READY, Phase.LATER, Phase.BACKOFF, Phase.HELD})


def check_state(state: str | None) -> None:
    if state not in (None, *STATES.values()):
        raise ValueError(f"{state!r} is not a state; there are {', '.join(dict.fromkeys(STATES.values()))}")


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


class Index(NamedTuple):
    """The rows that differ only in time. Filters and counts need nothing else."""

    phase: Phase
    lane: str
    keep: int = 0
    error: str = ""

    def __str__(self) -> str:
        return index_name(*self)

    @staticmethod
    @lru_cache(4096)
    def parse(text: str) -> "Index":
        """An index that this release does not know reads as a flag, which nothing lists or advances."""
        try:
            phase, keep, error, lane = text.split("|", 3)
            Lane.parse(lane)
            return Index(Phase(phase), lane, int(keep or 0), error)
        except (ValueError, TypeError):
            return Index(Phase.FLAG, str(Lane("celery_idem.unknown")))


@lru_cache(4096)
def index_name(phase: Phase, lane: str, keep: int, error: str) -> str:
    error = re.sub(r"[^\w.]", "_", error, flags=re.ASCII)[-80:]
    return f"{phase.value}|{keep or ''}|{error}|{lane}"


class Counts(NamedTuple):
    """What many processes count on one row. Adding to these conflicts with nothing."""

    open: int = 0  # These four are a flow's members, by state.
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    duplicates: int = 0  # Calls that were merged into the run.
    joined: int = 0  # Interests that were ever put into its parts.

    def plus(self, other: Sequence[int]) -> "Counts":
        return Counts(*map(int.__add__, self, other))

    @property
    def members(self) -> int:
        return sum(self[:4])


ZERO = Counts()
SKIPPED = Counts(succeeded=1)  # See `Task.skipped`.


class Row(Struct):
    id: str
    version: str
    index: str
    due: int
    token: str
    counts: Counts
    data: str
    key: str = ""  # No two rows hold the same one.
    started: int = 0  # When it was first claimed.
