"""Advances records on time that fall due soon, which the sweeper would do up to a tick late."""

import heapq
from collections.abc import Callable, Sequence
from time import monotonic

from ..errors import StoreUnavailable
from .background import Background, log

MOST = 1000  # Any more are left to the sweeper.


class Reminders(Background):
    def __init__(self, advance: Callable[[Sequence[str]], None]) -> None:
        self._advance = advance
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self._due: list[tuple[float, str]] = []

    def add(self, id: str, after: float) -> None:
        with self._lock:
            if len(self._due) < MOST:
                heapq.heappush(self._due, (monotonic() + after + 0.0005, id))
        self.nudge()

    def work(self) -> float | None:
        ids = {}
        with self._lock:
            while self._due and self._due[0][0] <= monotonic():
                ids[heapq.heappop(self._due)[1]] = True
        try:
            self._advance(list(ids))
        except StoreUnavailable as error:
            log.warning("Leaving what is due to the sweeper: %s", error)
        with self._lock:
            return max(0, self._due[0][0] - monotonic()) if self._due else None
