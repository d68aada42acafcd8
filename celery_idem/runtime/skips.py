"""Counts the direct calls that a remembered success has answered, in one commit a second and not one for each."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

from ..errors import StoreUnavailable
from .background import Background

EVERY = 1  # Seconds.


class Skips(Background):
    """The count is only shown, so a process that is killed or loses its store may lose the latest."""

    def __init__(self, save: Callable[[Mapping[str, int]], object]) -> None:
        self._save = save
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self._counts: Counter[str] = Counter()
        self._resting = True

    def add(self, id: str) -> None:
        with self._lock:
            self._counts[id] += 1
            was_resting, self._resting = self._resting, False
        if was_resting:
            self.nudge()

    def work(self) -> float | None:
        with self._lock:
            counts, self._counts, self._resting = self._counts, Counter(), not self._counts
        if not counts:
            return None
        with suppress(StoreUnavailable):
            self._save(counts)
        return EVERY

    def flush(self) -> None:
        if not self._stopped:
            self.work()
