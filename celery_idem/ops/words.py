"""Numbers and times as people read them."""

from collections.abc import Iterable
from datetime import datetime, timezone

from msgspec import Struct

from ..model.rows import FAILURE, PENDING, RETRY, REVOKED, SECOND, STARTED, SUCCESS

ORDER = (PENDING, STARTED, RETRY, SUCCESS, FAILURE, REVOKED)
CAP = 10_000  # Where a database stops counting one index.


class Count(Struct):
    number: int
    more: bool = False  # Counting stopped early.

    def __str__(self) -> str:
        return f"{self.number:,}{'+' * self.more}"

    @staticmethod
    def sum(counts: "Iterable[Count]") -> "Count":
        counts = list(counts)
        return Count(sum(count.number for count in counts), any(count.more for count in counts))


def moment(time: int) -> datetime:
    return datetime.fromtimestamp(time / SECOND, timezone.utc)


def span(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds * 1000, 1):.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def relative(time: int, now: int) -> str:
    seconds = abs(now - time) / SECOND
    return "now" if seconds < 2 else f"in {span(seconds)}" if time > now else f"{span(seconds)} ago"


def number_of(count: Count | int, noun: str) -> str:
    count = count if isinstance(count, Count) else Count(count)
    return f"{count} {noun}{'s' * (count.number != 1)}"


def jobs(count: Count | int) -> str:
    return number_of(count, "job")
