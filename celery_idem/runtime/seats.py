"""Memory that a worker's parent shares with its children, with a seat for each slice.

There the parent writes until when the slice may go on, and the slice writes whether its lane had a job.
"""

import mmap
from itertools import count
from time import monotonic

SEATS = 2**14  # They are handed out in turn. Two slices that get the same one only end sooner or later than is fair.
UNKNOWN, FOUND, EMPTY = 0, 1, 2  # What a slice's latest claim has shown of its lane.


class Seats:
    """A child that was not forked has memory of its own, in which no slice is ever extended."""

    def __init__(self) -> None:
        self._until = memoryview(mmap.mmap(-1, 8 * SEATS)).cast("d")
        self.findings = mmap.mmap(-1, SEATS)
        self._numbers = count()

    def take(self) -> int:
        seat = next(self._numbers) % SEATS
        self._until[seat], self.findings[seat] = 0, UNKNOWN
        return seat

    def extend(self, seat: int, seconds: float) -> None:
        self._until[seat] = monotonic() + seconds

    def is_extended(self, seat: int) -> bool:
        return monotonic() < self._until[seat]
