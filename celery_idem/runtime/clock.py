"""The store's time, known without asking for it on every use."""

from collections.abc import Callable
from time import monotonic

from ..model.rows import SECOND

FRESH = 10  # Seconds for which a sample is trusted.
QUICK = 0.005


class Clock:
    """Every process reads the one clock of the store, so a machine's own clock may be anything."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = read
        self._offset = 0.0
        self._expires = 0.0
        self.ahead = 0  # Tests move time on with this.

    def now(self) -> int:
        if monotonic() >= self._expires:
            self._sample()
        return round(monotonic() * SECOND + self._offset) + self.ahead

    def doubt(self) -> None:
        """The store was away, and may now be another machine."""
        self._expires = 0

    def _sample(self) -> None:
        samples = []
        for _ in range(3):
            before, time, after = monotonic(), self._read(), monotonic()
            samples.append((after - before, time - (before + after) / 2 * SECOND))
            if after - before < QUICK:
                break
        took, self._offset = min(samples)
        self._expires = monotonic() + (FRESH if took < 0.1 else 0.5)
