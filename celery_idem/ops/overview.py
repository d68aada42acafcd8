"""The state of the whole store, from counts of its shelves. Its cost does not grow with the number of jobs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cached_property

from msgspec import Struct

from ..model.record import ENDED, SECOND, STATES, Kind, Lane, Phase, Record, Shelf
from ..runtime.engine import Engine
from ..stores import NEVER
from .masks import Shown
from .words import CAP, ORDER, Count, moment, span

BARS = 20
WINDOWS = (3600, 600, 60)
CAUSES = 15
SPANS = 250  # Counted in one request, during which Redis serves nobody else.
_OWN = {"unknown", *(kind.task for kind in Kind)}


class Tally(Struct):
    """The jobs of one task, of one queue, or all."""

    name: str
    counts: dict[str, Count]
    oldest: float  # Seconds for which a job has been due without starting.

    @property
    def waited(self) -> str:
        return span(self.oldest) if self.oldest else ""


class Cause(Struct):
    task: str
    state: str
    error: str  # Empty for jobs between retries, which are not filed by their error.
    count: Count
    latest: str


class Bar(Struct):
    start: datetime
    succeeded: int
    failed: int


class Overview:
    """Each part is read when it is first used."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.now = engine, engine.clock.now()
        shelves = {Shelf.parse(name): first for name, first in engine.store.shelves().items()}
        self.firsts = {shelf: first for shelf, first in shelves.items() if shelf.phase in STATES}
        # A pause is a flag in its task's lane; the other flags are the library's own.
        flags = {lane_of(shelf).task for shelf in shelves if shelf.phase is Phase.FLAG}
        self.paused = sorted(flags - _OWN)

    @property
    def pausable(self) -> set[str]:
        """The tasks that have jobs or are paused. Flows are not tasks."""
        return {lane_of(shelf).task for shelf in self.firsts}.union(self.paused) - _OWN

    def _ask(self, spans: list[tuple[str, int, int]], cap: int | None) -> list[int]:
        lots = (spans[first : first + SPANS] for first in range(0, len(spans), SPANS))
        return [count for lot in lots for count in self.engine.store.count(lot, cap)]

    def count(self, shelves: Iterable[Shelf], since: int, cap: int | None) -> dict[Shelf, Count]:
        shelves = list(shelves)
        counts = self._ask([(str(shelf), since, 2 * NEVER) for shelf in shelves], cap)
        return {shelf: Count(count, count == cap) for shelf, count in zip(shelves, counts, strict=True)}

    @cached_property
    def _counts(self) -> dict[Shelf, Count]:
        return self.count(self.firsts, 0, CAP)

    def waited(self, shelves: Iterable[Shelf]) -> float:
        """For how many seconds the oldest of their jobs has been due."""
        firsts = [self.firsts[shelf] for shelf in shelves if shelf.phase not in ENDED]
        return (self.now - min([self.now, *firsts])) / SECOND

    def _tally(self, name: str, shelves: list[Shelf]) -> Tally:
        counts = {state: Count.sum(self._counts[s] for s in shelves if STATES[s.phase] == state) for state in ORDER}
        return Tally(name, counts, self.waited(shelves))

    @cached_property
    def total(self) -> Tally:
        return self._tally("", list(self.firsts))

    @cached_property
    def tasks(self) -> list[Tally]:
        return [self._tally(*item) for item in grouped(self.firsts, lambda shelf: lane_of(shelf).task).items()]

    @cached_property
    def queues(self) -> list[Tally]:
        queues = grouped(self.firsts, lambda shelf: lane_of(shelf).queue)
        return [self._tally(name, shelves) for name, shelves in queues.items() if name]

    def active(self) -> list[Shelf]:
        """The shelves of tasks that are not paused."""
        return [shelf for shelf in self.firsts if lane_of(shelf).task not in self.paused]

    @cached_property
    def stalled(self) -> list[str]:
        """The queues in which a job has been due for a whole lease, while none has run."""
        lease, stalled = self.engine.settings.lease, []
        everything = grouped(self.firsts, lambda shelf: lane_of(shelf).queue)
        for queue, shelves in grouped(self.active(), lambda shelf: lane_of(shelf).queue).items():
            if queue and self.waited(shelf for shelf in shelves if shelf.phase is not Phase.HELD) > lease:
                since = dict.fromkeys((Phase.SUCCEEDED, Phase.FAILED), self.now - round(lease * SECOND))
                since[Phase.RUNNING] = self.now
                signs = [(str(shelf), since[shelf.phase], NEVER) for shelf in everything[queue] if shelf.phase in since]
                if not any(self.engine.store.count(signs, 1)):
                    stalled.append(queue)
        return stalled

    def problems(self, max_wait: float | None = None, max_failed: int | None = None) -> list[str]:
        found = [f"No worker is taking jobs from the queue {queue}." for queue in self.stalled]
        if max_wait is not None and (waited := self.waited(self.active())) > max_wait:
            found.append(f"A job has waited for {span(waited)}.")
        if max_failed is not None:
            failed = Count.sum(self.count(self.on(Phase.FAILED), 0, max_failed + CAP).values())
            found += [f"Failed jobs: {failed}."] * (failed.number > max_failed)
        return found

    def on(self, *phases: Phase) -> list[Shelf]:
        return [shelf for shelf in self.firsts if shelf.phase in phases]

    @cached_property
    def causes(self) -> list[Cause]:
        """Failures by task and error, commonest first. The first few have their latest message."""
        groups = defaultdict(list)
        for shelf in self.on(Phase.FAILED, Phase.BACKOFF):
            groups[lane_of(shelf).task, STATES[shelf.phase], shelf.error].append(shelf)
        causes = [Cause(*key, Count.sum(self._counts[s] for s in shelves), "") for key, shelves in groups.items()]
        causes.sort(key=lambda cause: (-cause.count.number, cause.task in _OWN, cause.task))
        for cause in causes[:CAUSES]:
            shelves = groups[cause.task, cause.state, cause.error]
            if rows := [row for shelf in shelves for row in self.engine.store.page(str(shelf), (NEVER, ""), 0, 1)]:
                cause.latest = Shown(self.engine, Record.load(max(rows, key=lambda row: row.due))).error
        return causes

    def chart(self) -> tuple[int, list[Bar]]:
        """A number of seconds, and the jobs that ended in them. It is shorter where counting would be slow."""
        shelves = [shelf for shelf in self.on(Phase.SUCCEEDED, Phase.FAILED) if lane_of(shelf).task not in _OWN]
        for window in WINDOWS:
            step = window * SECOND // BARS
            starts = [(self.now // step - back) * step for back in reversed(range(BARS))]
            counts = self.count(shelves, starts[0], CAP)
            shelves = [shelf for shelf, count in counts.items() if count.number]
            if not any(count.more for count in counts.values()):
                break
        cells = [(shelf, start) for shelf in shelves for start in starts if start + step > self.firsts[shelf]]
        numbers = self._ask([(str(shelf), start, start + step) for shelf, start in cells], CAP)
        bars = {start: Bar(moment(start), 0, 0) for start in starts}
        for (shelf, start), number in zip(cells, numbers, strict=True):
            bars[start].failed += number * (shelf.phase is Phase.FAILED)
            bars[start].succeeded += number * (shelf.phase is Phase.SUCCEEDED)
        return window, list(bars.values())


def lane_of(shelf: Shelf) -> Lane:
    return Lane.parse(shelf.lane)


def grouped(shelves: Iterable[Shelf], name: Callable[[Shelf], str]) -> dict[str, list[Shelf]]:
    groups = defaultdict(list)
    for shelf in shelves:
        groups[name(shelf)].append(shelf)
    return dict(sorted(groups.items(), key=lambda item: (item[0] in _OWN, item[0])))
