"""The store seam: three atomic writes and a few queries. A store knows nothing of what a job means.

A *row* is one run, or one piece of housekeeping. It is in one *index*, where rows are ordered by `due`. It may hold
a *key*, which no other row holds, and may own *parts*: a flow's members, a run's interests, or a large value. Every
decision is made above the seam and arrives as a `Change`, which is applied whole, and only if the rows that it was
based on are still the same. A *limiter* is the one row that the store changes by itself, since every job under a limit
writes it, and they would otherwise spend their time on conflicts.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from ..errors import ConfigError
from ..model.limiters import Rules
from ..model.rows import ACTIVE, NEVER, ZERO, Counts, Phase, Row

if TYPE_CHECKING:
    from .format1 import OldStore

KEEP_DUE = -1
DROP_STEP = 1000
Span = tuple[str, str]  # The names of indexes that lie between these two.
EVERY: Sequence[Span] = (("", "\x7f"),)
UNLIMITED = 2**31 - 1
OUTBOX = "outbox"


def spans_of(phases: Iterable[Phase]) -> list[Span]:
    return [(f"{phase.value}|", f"{phase.value}}}") for phase in phases]


class Write(Struct, array_like=True):
    """Store a row, or delete it if `index` is empty."""

    id: str
    version: str  # What the row's version must be; empty if there must be no row.
    index: str
    due: int  # KEEP_DUE leaves it, so that a renewal is not undone.
    token: str
    data: str
    add: Counts = ZERO
    key: str = ""  # No other row may hold it, unless the same change takes it from that row.
    started: int = 0
    was_due: int = 0  # If set, `due` must be this too: the lease was not renewed meanwhile.
    was_joined: int = -1  # If set, `counts.joined` must be this too: no interest was added meanwhile.
    takes_key: bool = False  # The row exists, and did not hold `key` before.
    sent_at: int = 0  # Only for those who read a store with its own tools.


class Part(Struct, array_like=True):
    """A value that a row owns. Tagged ones can be listed by `position`. Writing empty `data` deletes it."""

    owner: str
    name: str
    tag: str
    position: int
    data: str


class Claim(Struct, array_like=True):
    """Move the first row of `index` to the index `to` under a lease, unless the row `unless` exists."""

    index: str
    to: str
    token: str
    until: int
    unless: str
    now: int = 0  # Becomes its `started`, if it has none.


class LimiterChange(Struct, array_like=True):
    """Jobs take, leave and wait, in this order. Then the first that wait get the places that are free.

    A held row that gets a place moves to its lane, with the commit's version. The limiter's row is made when it is
    needed, is due when time alone will free a place, and is deleted once it is empty. limiting.py has the details.
    """

    id: str
    now: int
    rules: Rules  # For a limiter that has none yet, or with `tunes` for any.
    tunes: bool = False
    lanes: list[str] = []
    take: str = ""  # A job that starts. The whole commit is refused if it can have no place, or the rate forbids it.
    leaves: list[str] = []  # Never refused, and harmless for a job that has left already.
    waits: list[tuple[str, int]] = []  # Each job with its position. 0 keeps the one that it has, or else is the last.
    look_at: int = NEVER  # While jobs wait in an unordered limiter with several lanes, it is due by then.
    looked: bool = False  # An earlier such time no longer counts.

    @property
    def jobs(self) -> list[str]:
        return [self.take, *self.leaves, *(job for job, _ in self.waits)]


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
    limiters: Sequence[LimiterChange] = ()  # Made after the writes, and before the claim.
    delivers: str = ""  # An entry to delete from the outbox, if the store `has_outbox`. It refuses if there is none.

    def conflicts(self, rows: Mapping[str, Row], holders: Iterable[Row]) -> dict[str, Row | None]:
        """Given the rows that it names, and those that hold its keys: the ones that keep it from being applied."""

        def fits(id: str, version: str, due: int = 0, joined: int = -1) -> bool:
            row = rows.get(id)
            return (
                row.version == version and due in (0, row.due) and joined in (-1, row.counts.joined)
                if row
                else not version
            )

        stale = [w.id for w in self.writes if not fits(w.id, w.version, w.was_due, w.was_joined)]
        stale += [id for id, version in self.checks if not fits(id, version)]
        keys = {write.id: write.key for write in self.writes}
        wanted = Counter(keys.values())
        taken = {
            row.id: row for row in holders if row.id not in keys or (keys[row.id] == row.key and wanted[row.key] > 1)
        }
        return {id: rows.get(id) for id in stale} | taken


class Reply(Struct):
    # If not None, nothing was applied. The rows that differ, and those that hold a key which was asked for, by id.
    conflicts: dict[str, Row | None] | None = None
    drained: list[str] = []
    claimed: Row | None = None
    refusal: str = ""  # With no conflicts: OUTBOX, or a limiter that has refused its take. Nothing was applied.
    woken: list[tuple[str, str]] = []  # The id and index of the rows that limiters have moved to their lanes.
    reminders: list[tuple[str, int]] = []  # The id and `due` of limiters that this commit has given a time to go on.


class Wakeups(Struct, array_like=True):
    """What is known of the messages that wake workers for an index. Messages are numbered."""

    index: str
    unless: str  # As in Claim.
    sent: int = 0  # In replies: the last number that was handed out.
    seen: int = 0  # The highest that has reached a worker.
    touched: int = 0  # When either of those last grew.
    pace: int = 0  # How long a job takes; 0 if not known.
    ready: int = 0  # In replies: the rows that could be claimed.
    oldest: int = 0  # In replies: the first one's `due`.
    take: int = 0  # How many numbers are asked for. In replies: that many, ending with `sent`, or 0.
    window: int = 0  # They are refused if more than this many would then be coming.

    @property
    def coming(self) -> int:
        """Queues are first in, first out: what was sent before the latest message seen is not coming any more."""
        return self.sent - self.seen


class Store(ABC):
    """Any method may raise StoreUnavailable, and may have been applied all the same.

    StoreRefused means that the store is there, and that sending the same request again would not help.
    """

    resends = 0  # Grows whenever a request was sent again, so that a caller knows it may have missed a reply.

    def has_outbox(self, database: str) -> bool:
        """Whether a commit can delete entries from that database's outbox."""
        return False

    @abstractmethod
    def commit(self, change: Change) -> Reply: ...

    @abstractmethod
    def renew(self, tokens: Sequence[str], until: int) -> None:
        """Raise `due` to `until` for the rows that these tokens hold. Versions stay."""

    @abstractmethod
    def wakeups(self, news: Sequence[Wakeups], cap: int) -> list[Wakeups]:
        """Raise `seen`, replace `pace` unless 0, hand out numbers, and report. Wakeups need not be durable.

        A `seen` that was never handed out is ignored. `ready` and `oldest` may rest on the first `cap` rows.
        Unless `cap` is 0, an index in which nothing could be claimed gets no numbers.
        """

    @abstractmethod
    def time(self) -> int: ...

    @abstractmethod
    def read(self, ids: Sequence[str]) -> dict[str, Row]: ...

    @abstractmethod
    def holders(self, keys: Sequence[str]) -> list[Row]:
        """The rows that hold these keys."""

    @abstractmethod
    def held(self, token: str) -> list[Row]: ...

    @abstractmethod
    def indexes(self, spans: Sequence[Span] = EVERY, limit: int = UNLIMITED) -> dict[str, int]:
        """Each index that has rows, with its lowest `due`. Of each span, the first `limit` by name at most."""

    def active(self, now: int) -> dict[str, int]:
        """The same for the ACTIVE phases. It may miss a row for a while that was stored long after it was due."""
        return self.indexes(spans_of(ACTIVE))

    @abstractmethod
    def page(self, index: str, start: tuple[int, str], end: int, limit: int) -> list[Row]:
        """Rows in order of (due, id), from beyond `start` to the due time `end`; backwards if that is lower."""

    def sift(
        self, index: str, start: tuple[int, str], end: int, limit: int, needles: Sequence[str]
    ) -> tuple[list[Row], tuple[int, str] | None]:
        """The rows of a backward `page` whose id starts with a needle, or whose data has one, and where to go on.

        Needles are ASCII without % or _, in lower case, and match any case. A server keeps the other rows.
        """
        rows = self.page(index, start, end, limit)
        found = [row for row in rows if any(row.id.startswith(n) or n in row.data.lower() for n in needles)]
        return found, (rows[-1].due, rows[-1].id) if len(rows) == limit else None

    @abstractmethod
    def count(self, spans: Sequence[tuple[str, int, int]], cap: int | None = None) -> list[int]:
        """For each (index, low, high), the rows with low <= due < high. A count may stop at `cap`."""

    @abstractmethod
    def parts(self, owner: str, names: Sequence[str]) -> dict[str, Part]: ...

    @abstractmethod
    def tagged(self, owner: str, tag: str, after: int, limit: int) -> list[Part]:
        """An owner's parts with this tag and a position above `after`, in order."""

    def verify(self) -> None:  # noqa: B027
        """Raise ConfigError if this server could lose rows, or holds jobs in an earlier format."""

    def format1(self) -> "OldStore":
        """What an earlier release has left on the same server, for `idem migrate`."""
        raise ConfigError("Only a store in Redis or in a database can hold format 1")

    def warnings(self) -> list[str]:
        """What an operator should change about the server, though the store works on it."""
        return []

    def repair(self, now: int, until: int) -> None:  # noqa: B027
        """Do a bounded step of mending what a crash has torn. A lost `due` becomes `now`, or for a lease `until`."""

    def close(self) -> None:  # noqa: B027
        """Drop idle connections. The store stays usable."""
