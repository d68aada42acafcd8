"""The one clock of a test, which is the process's: time-machine or freezegun moves it for jobs and code alike."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta, timezone

import time_machine

from ..model.rows import SECOND
from ..runtime.clock import Clock
from ..stores import Store


def process_time() -> int:
    return round(datetime.now(timezone.utc).timestamp() * SECOND)


class ProcessClock(Clock):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        # Jobs are ordered by when they were sent. While a test freezes time, this clock runs ahead by microseconds.
        self._lead = 0
        self._travel = ExitStack()

    def now(self) -> int:
        return process_time() + self._lead + self.ahead

    def reach(self, time: int) -> None:
        """Catch up with the last time that a commit gave a job. A gap of seconds means the test went back in time."""
        if 0 < (behind := time - self.now()) < SECOND:
            self._lead += behind

    def move(self, microseconds: int) -> None:
        """Move freezegun's time if the test has frozen it, and otherwise time-machine's. The two cannot be nested."""
        delta = timedelta(microseconds=microseconds)
        if not delta:
            return
        if (freezegun := sys.modules.get("freezegun.api")) and freezegun.freeze_factories:
            frozen = freezegun.freeze_factories[-1]
            frozen.move_to(frozen() + delta)
        elif time_machine.escape_hatch.is_travelling():
            time_machine.traveller_stack[-1].shift(delta)
        else:
            self._travel.enter_context(time_machine.travel(delta))

    @contextmanager
    def without_lead(self) -> Iterator[None]:
        """A job that is due must not read a time before its `eta`, not even by microseconds."""
        lead, self._lead = self._lead, 0
        self.move(lead)
        try:
            yield
        finally:
            self.move(-lead)
            self._lead += lead

    def reset(self) -> None:
        """Go back to the real time, unless the test has a time of its own."""
        self._travel.close()
