"""The store's time, known without asking for it on every use."""

from math import inf
from time import monotonic

from ..model.housekeeping import TURN
from ..model.rows import SECOND
from ..stores import Store, Wakeups

FRESH = 10  # Seconds for which a sample is trusted.
QUICK = 0.005
SLOW = 0.9  # The rate at which time passes until a clock that has stepped back catches up.
LARGEST_STEP = 3600 * SECOND  # Beyond this, the earlier time is taken for the wrong one.


class Clock:
    """Every process reads the one clock of the store, so a machine's own clock may be anything.

    If the store's clock steps back, every backoff and rate limit would stall for that long. So time goes on from the
    sweepers' latest turn instead, a little slowly, until the store's clock has caught up.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._offset = 0.0
        self._slow_offset = -inf
        self._expires = 0.0
        self.ahead = 0  # The library's own tests set the jobs' time apart from the process's with this.

    def now(self) -> int:
        if monotonic() >= self._expires:
            self._sample()
        elapsed = monotonic() * SECOND
        return round(max(elapsed + self._offset, elapsed * SLOW + self._slow_offset)) + self.ahead

    def doubt(self) -> None:
        """The store was away, and may now be another machine."""
        self._expires = 0

    def _sample(self) -> None:
        (turn,) = self._store.wakeups([Wakeups(TURN, "")], 0)
        samples = []
        for _ in range(3):
            before, time, after = monotonic(), self._store.time(), monotonic()
            samples.append((after - before, time - (before + after) / 2 * SECOND))
            if after - before < QUICK:
                break
        took, offset = min(samples)
        elapsed, reached = monotonic() * SECOND, turn.touched - self.ahead
        if 0 < reached - (elapsed + offset) < LARGEST_STEP:
            # The turn is up to a second old, and a process that knows the time better does not go back to it.
            own = max(elapsed + self._offset, elapsed * SLOW + self._slow_offset)
            self._slow_offset = max(reached, min(own, reached + SECOND)) - elapsed * SLOW
        else:
            self._slow_offset = -inf
        self._offset = offset
        self._expires = monotonic() + (FRESH if took < 0.1 else 0.5)
