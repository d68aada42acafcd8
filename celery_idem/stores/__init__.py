"""The store seam: three atomic writes and a few queries. A store knows nothing of what a job means.

A *row* is one job, flow or gate. It lies on one *shelf*, where rows are ordered by `due`, and may own *parts*:
a flow's members, a gate's line, or a value too large for the row. Every decision is made above the seam and
arrives as a `Change`, which is applied whole, and only if the rows it was based on are still the same.
Times are microseconds on the store's clock.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

NEVER = 4 * 10**15  # Added to a row's `due` while only another job's end can move it on.
KEEP_DUE = -1
DROP_STEP = 1000


class Counts(NamedTuple):
    """A row's members by state, and the duplicates it absorbed. Adding to these conflicts with nothing."""

    open: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    duplicates: int = 0

    def plus(self, other: Sequence[int]) -> "Counts":
        return Counts(*map(int.__add__, self, other))

    @property
    def members(self) -> int:
        return sum(self[:4])


ZERO = Counts()


class Row(Struct):
    id: str
    version: str
    shelf: str
    due: int
    token: str
    counts: Counts
    data: str


class Write(Struct, array_like=True):
    """Store a row, or delete it if `shelf` is empty."""

    id: str
    version: str  # What the row's version must be; empty if there must be no row.
    shelf: str
    due: int  # KEEP_DUE leaves it, so that a renewal is not undone.
    token: str
    data: str
    add: Counts = ZERO
    reset: bool = False  # Start the counts from zero.
    was_due: int = 0  # If set, `due` must be this too: the lease was not renewed meanwhile.


class Part(Struct, array_like=True):
    """A value that a row owns. Tagged ones can be listed by `position`. Writing empty `data` deletes it."""

    owner: str
    name: str
    tag: str
    position: int
    data: str


class Claim(Struct, array_like=True):
    """Move the first row of `shelf` to the shelf `to` under a lease, unless the row `unless` exists."""

    shelf: str
    to: str
    token: str
    until: int
    unless: str


class Change(Struct, array_like=True):
    version: str  # Random. Every row that is written, claimed or drained gets it.
    writes: Sequence[Write] = ()
    checks: Sequence[tuple[str, str]] = ()  # The id and version of rows that must be unchanged.
    parts: Sequence[Part] = ()
    # For rows that are not written. One whose `open` falls to 0 is drained: NEVER is taken off its `due`.
    counts: Sequence[tuple[str, Counts]] = ()
    drops: Sequence[str] = ()  # Owners of which at least DROP_STEP parts, or all, are deleted.
    claim: Claim | None = None  # Made after the writes.
    new_work: bool = False  # A full store refuses this, and must still take the rest.


class Reply(Struct):
    conflicts: dict[str, Row | None] | None = None  # If not None, nothing was applied. The rows as they are.
    drained: Sequence[str] = ()
    claimed: Row | None = None


class Hint(Struct, array_like=True):
    """What is known of the messages that wake workers for a shelf. Messages are numbered."""

    shelf: str
    unless: str  # As in Claim.
    sent: int = 0
    seen: int = 0
    touched: int = 0  # When either of those last grew.
    pace: int = 0  # How long a job takes; 0 if not known.
    ready: int = 0  # In replies: the rows that could be claimed.
    oldest: int = 0  # In replies: the first one's `due`.


class Store(ABC):
    """Any method may raise StoreUnavailable, and may have been applied all the same."""

    resends = 0  # Grows whenever a request was sent again, so that a caller knows it may have missed a reply.

    @abstractmethod
    def commit(self, change: Change) -> Reply: ...

    @abstractmethod
    def renew(self, tokens: Sequence[str], until: int) -> None:
        """Raise `due` to `until` for the rows that these tokens hold. Versions stay."""

    @abstractmethod
    def hints(self, news: Sequence[Hint], cap: int) -> list[Hint]:
        """Raise `sent`, `seen` and `touched`, replace `pace` unless 0, and report. Hints need not be durable.

        `ready` and `oldest` may rest on the first `cap` rows.
        """

    @abstractmethod
    def time(self) -> int: ...

    @abstractmethod
    def read(self, ids: Sequence[str]) -> dict[str, Row]: ...

    @abstractmethod
    def held(self, token: str) -> list[Row]: ...

    @abstractmethod
    def shelves(self) -> dict[str, int]:
        """Each shelf that has rows, with its lowest `due`."""

    @abstractmethod
    def page(self, shelf: str, start: tuple[int, str], end: int, limit: int) -> list[Row]:
        """Rows in order of (due, id), from beyond `start` to the due time `end`; backwards if that is lower."""

    @abstractmethod
    def count(self, spans: Sequence[tuple[str, int, int]], cap: int | None = None) -> list[int]:
        """For each (shelf, low, high), the rows with low <= due < high. A count may stop at `cap`."""

    @abstractmethod
    def parts(self, owner: str, names: Sequence[str]) -> dict[str, Part]: ...

    @abstractmethod
    def tagged(self, owner: str, tag: str, after: int, limit: int) -> list[Part]:
        """An owner's parts with this tag and a position above `after`, in order."""

    def verify(self) -> None:  # noqa: B027
        """Raise ConfigError if this server could lose rows."""

    def close(self) -> None:  # noqa: B027
        """Drop idle connections. The store stays usable."""
