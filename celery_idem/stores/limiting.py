"""What a `LimiterChange` does to a limiter. Redis and PostgreSQL take the same steps in Lua and SQL."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ..model.limiters import LIMITERS, PLACED, QUEUED, LimiterState
from ..model.rows import NEVER, SECOND, Counts, Phase, Row
from . import LimiterChange, Part

MOST_PLACED = 1000  # In one commit. The limiter is due at once if it has room for more.
SKEW = 10 * SECOND  # A rate that is further ahead than this has seen the clock set back.


def lane_index(index: str) -> str:
    """Where a row goes when it gets a place, or "" if it is not held and stays where it is."""
    phase, _, rest = index.partition("|")
    return f"{Phase.READY.value}|{rest}" if phase == Phase.HELD.value else ""


class Limiting:
    """One change to one limiter, worked out in memory. `parts` are the stored ones of the jobs that it names."""

    def __init__(self, change: LimiterChange, row: Row | None, parts: Mapping[str, Part]) -> None:
        self.change, self.parts = change, dict[str, Part]()
        self._stored, self._was_due = dict(parts), row.due if row else NEVER
        self._counts = {QUEUED: row.counts.open if row else 0, PLACED: row.counts.succeeded if row else 0, "": 0}
        state = self._state = (row and LimiterState.parse(row.data)) or LimiterState(change.rules)
        # A request that was slow on its way has an older time than one that overtook it, and must not seem early.
        if 0 < state.last_position - change.now < SKEW:
            change = self.change = replace(change, now=state.last_position)
        state.last_position = max(state.last_position, change.now)
        shift = 0
        if change.tunes:
            shift, state.rules = change.rules.interval - state.rules.interval, change.rules
        latest = change.now + state.rules.interval + state.rules.lead + SKEW
        state.next_place, state.next_start = (
            min(time + shift, latest) if time and state.rules.interval else 0
            for time in (state.next_place, state.next_start)
        )
        self._has_new_lane = not set(change.lanes) <= set(state.lanes)
        state.lanes = tuple(dict.fromkeys((*state.lanes, *change.lanes)))

    def _part(self, job: str) -> Part:
        return self.parts.get(job) or self._stored.get(job) or Part(self.change.id, job, "", 0, "")

    def _tag(self, job: str, tag: str, position: int = 0) -> None:
        old = self._part(job)
        self._counts[old.tag] = max(0, self._counts[old.tag] - 1)
        self._counts[tag] += 1
        self.parts[job] = Part(self.change.id, job, tag, position or old.position, "1" if tag else "")

    def _position(self, job: str) -> int:
        if not (position := self._part(job).position):
            position = self._state.last_position = self._state.last_position + 1
        return position

    def take(self) -> bool:
        """False if the limiter refuses the start."""
        job, now, state = self.change.take, self.change.now, self._state
        capacity, interval, lead, _ = state.rules
        if not job:
            return True
        is_new = self._part(job).tag != PLACED
        if 0 < capacity < self._counts[PLACED] + is_new or (is_new and self._counts[QUEUED]):
            return False
        if interval:
            if now < state.next_start - lead:
                return False
            state.next_start = max(state.next_start, now) + interval
        self._tag(job, PLACED, self._position(job))
        return True

    def give_places(self, first: Callable[[int], list[Part]]) -> list[str]:
        """Returns the jobs that get one. `first` gives so many of the stored parts that are queued, in order."""
        change, state = self.change, self._state
        for job in change.leaves:
            self._tag(job, "")
            self._stored.pop(job, None)
            self.parts[job].position = 0
        for job, position in change.waits:
            self._tag(job, QUEUED, position or self._position(job))
        capacity, interval, lead, _ = state.rules
        room = min(self._counts[QUEUED], MOST_PLACED, capacity - self._counts[PLACED] if capacity else MOST_PLACED)
        if interval:
            # Places are paced apart from starts, so that the time it takes to wake a worker does not lower the rate.
            # One that was given up without a start does not count.
            soonest = max(state.next_start, change.now)
            state.next_place = min(max(state.next_place, soonest), soonest + self._counts[PLACED] * interval)
            room = min(room, (change.now + lead - state.next_place) // interval + 1)
        if room < 1:
            return []
        self._stored.update((part.name, part) for part in first(room + len(self.parts)))
        queued = [part for part in (self._stored | self.parts).values() if part.tag == QUEUED]
        jobs = [part.name for part in sorted(queued, key=lambda part: (part.position, part.name))[:room]]
        for job in jobs:
            self._tag(job, PLACED)
        if len(jobs) < room:  # Someone has deleted parts by hand.
            self._counts[QUEUED] = 0
        state.next_place += len(jobs) * interval
        return jobs

    def drop(self, job: str) -> None:
        """Take back the place of a job whose row is gone."""
        self._tag(job, "")

    def row(self, version: str) -> Row | None:
        """The limiter as it is afterwards, or None if it has nothing left to remember."""
        change, state, queued, placed = self.change, self._state, self._counts[QUEUED], self._counts[PLACED]
        due = NEVER if queued or placed else state.next_start
        if queued and not 0 < state.rules.capacity <= placed:
            due = max(change.now, state.next_place - state.rules.lead)
        if queued and len(state.lanes) > 1 and not state.rules.ordered:
            earlier = change.now if self._has_new_lane else NEVER if change.looked else self._was_due
            due = min(due, change.look_at, earlier)
        if not (queued or placed or due > change.now):
            return None
        return Row(change.id, version, LIMITERS, due, "", Counts(queued, placed), str(state))

    def reminder(self, row: Row | None) -> list[tuple[str, int]]:
        """Only the commit that sets a time reports it, so that one process sees to it."""
        return [(row.id, row.due)] if row and row.counts.open and row.due not in (NEVER, self._was_due) else []
