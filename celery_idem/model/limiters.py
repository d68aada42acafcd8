"""A limiter as every store keeps it: a row with its numbers, and a part for each job that waits or has a place."""

import re
from typing import NamedTuple

from msgspec import Struct

from .rows import Index, Lane, Phase

LIMITERS = str(Index(Phase.UPKEEP, str(Lane("celery_idem.limiter"))))
QUEUED, PLACED = "queued", "placed"  # The tags of its parts. Its `counts` begin with how many there are of each.
_FIRST_LINE = re.compile(r"(?:-?\d{1,16},){7}\n", re.ASCII)


class Rules(NamedTuple):
    """Without any, a limiter lets every job through."""

    capacity: int = 0  # How many places it has.
    interval: int = 0  # Between two starts.
    lead: int = 0  # By how much a start may be early.
    ordered: int = 0


class LimiterState(Struct):
    """The data of a limiter's row: a line of numbers, then a line for each lane that has used it."""

    rules: Rules = Rules()
    next_place: int = 0  # These two times keep the rate: it is ahead of both by its `lead` at most.
    next_start: int = 0
    last_position: int = 0  # In its queue. It is also no less than the time of any change.
    lanes: tuple[str, ...] = ()

    def __str__(self) -> str:
        numbers = (*self.rules, self.next_place, self.next_start, self.last_position)
        return "\n".join(["".join(f"{number}," for number in numbers), *self.lanes, ""])

    @staticmethod
    def parse(text: str) -> "LimiterState | None":
        if not _FIRST_LINE.match(text):
            return None
        first, *lanes, _ = text.split("\n")
        *rules, next_place, next_start, last_position = map(int, first.split(",")[:-1])
        return LimiterState(Rules(*rules), next_place, next_start, last_position, tuple(filter(_is_lane, lanes)))


def _is_lane(text: str) -> bool:
    return Index.parse(str(Index(Phase.READY, text))).phase is Phase.READY
