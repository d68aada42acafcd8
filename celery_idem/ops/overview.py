"""The state of the whole store, from counts of its indexes. Its cost does not grow with the number of jobs."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import cached_property

from msgspec import Struct

from ..machine.limiter import is_ordered
from ..model.records import load_run
from ..model.rows import ENDED, FOREVER, NEVER, SECOND, STATES, Index, Lane, Phase
from ..model.runs import Run, Task
from ..model.specs import Kind
from ..runtime.engine import Engine
from .words import CAP, ORDER, Count, moment, span

BARS = 20
WINDOWS = (3600, 600, 60)
HELD = 15  # Indexes in which failed jobs that hold a line are looked for.
LINES = 5
SPANS = 250  # Counted in one request, during which Redis serves nobody else.


class Tally(Struct):
    """The jobs of one task, of one queue, or all."""

    name: str
    counts: dict[str, Count]
    oldest: float  # Seconds for which a job has been due without starting.

    @property
    def waited(self) -> str:
        return span(self.oldest) if self.oldest else ""


class Bar(Struct):
    start: datetime
    succeeded: int
    failed: int


class Overview:
    """Each part is read when it is first used."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.now = engine, engine.clock.now()
        indexes = {Index.parse(name): first for name, first in engine.indexes().items()}
        self.firsts = {index: first for index, first in indexes.items() if index.phase in STATES}
        # A pause is a flag in its task's lane; the other flags are the library's own.
        flags = {lane_of(index).task for index in indexes if index.phase is Phase.FLAG}
        self.paused = sorted(task for task in flags if not is_own(task))
        # See `Excuse`. A worker's names a queue, and a resumed task's does not.
        excuses = [lane_of(index) for index, due in indexes.items() if index.phase is Phase.UPKEEP and due > self.now]
        self._resumed, self._busy = {lane.task for lane in excuses}, {lane.queue for lane in excuses}

    @cached_property
    def flows(self) -> set[str]:
        """The names under which flows are listed. A workflow's is known only from one of its runs."""
        tasks = grouped(self.firsts, lambda index: lane_of(index).task)
        rows = {
            task: self.engine.store.page(str(indexes[0]), (-1, ""), 2 * NEVER, 1) for task, indexes in tasks.items()
        }
        return {task for task in tasks if is_own(task) or any(load_run(r).kind is Kind.WORKFLOW for r in rows[task])}

    def of_flows(self, indexes: Iterable[Index], wanted: bool = True) -> list[Index]:
        return [index for index in indexes if (lane_of(index).task in self.flows) == wanted]

    @property
    def pausable(self) -> set[str]:
        """The tasks that have jobs or are paused. Flows are not tasks."""
        return {task for index in self.firsts if not is_own(task := lane_of(index).task)}.union(self.paused)

    def _ask(self, spans: list[tuple[str, int, int]], cap: int | None) -> list[int]:
        lots = (spans[first : first + SPANS] for first in range(0, len(spans), SPANS))
        return [count for lot in lots for count in self.engine.store.count(lot, cap)]

    def count(self, indexes: Iterable[Index], since: int, cap: int | None) -> dict[Index, Count]:
        indexes = list(indexes)
        counts = self._ask([(str(index), since, 2 * NEVER) for index in indexes], cap)
        return {index: Count(count, count == cap) for index, count in zip(indexes, counts, strict=True)}

    @cached_property
    def counts(self) -> dict[Index, Count]:
        return self.count(self.firsts, 0, CAP)

    def waited(self, indexes: Iterable[Index]) -> float:
        """For how many seconds the oldest of their jobs has been due."""
        firsts = [self.firsts[index] for index in indexes if index.phase not in ENDED]
        return (self.now - min([self.now, *firsts])) / SECOND

    def _tally(self, name: str, indexes: list[Index]) -> Tally:
        counts = {state: Count.sum(self.counts[s] for s in indexes if STATES[s.phase] == state) for state in ORDER}
        return Tally(name, counts, self.waited(indexes))

    @cached_property
    def total(self) -> Tally:
        """Without flows: an order whose charge has failed is one failure, however many flows report it."""
        counts = self._tally("", self.of_flows(self.firsts, False)).counts
        return Tally("", counts, self.waited(self.firsts))

    @cached_property
    def flow_total(self) -> Tally:
        return self._tally("", self.of_flows(self.firsts))

    @cached_property
    def tasks(self) -> list[Tally]:
        return [self._tally(*item) for item in grouped(self.firsts, lambda index: lane_of(index).task).items()]

    @cached_property
    def queues(self) -> list[Tally]:
        queues = grouped(self.firsts, lambda index: lane_of(index).queue)
        return [self._tally(name, indexes) for name, indexes in queues.items() if name]

    def active(self) -> list[Index]:
        """The indexes of tasks that are not paused."""
        return [index for index in self.firsts if lane_of(index).task not in self.paused]

    @cached_property
    def stalled(self) -> list[str]:
        """The queues in which a job has been due for a whole lease, while none has run and no worker was busy."""
        lease, stalled = self.engine.settings.lease, []
        everything = grouped(self.firsts, lambda index: lane_of(index).queue)
        active = [index for index in self.active() if lane_of(index).task not in self._resumed]
        for queue, indexes in grouped(active, lambda index: lane_of(index).queue).items():
            due = (index for index in indexes if index.phase not in (Phase.HELD, Phase.NEXT))
            if queue and queue not in self._busy and self.waited(due) > lease:
                since = dict.fromkeys((Phase.SUCCEEDED, Phase.FAILED), self.now - round(lease * SECOND))
                since[Phase.RUNNING] = self.now
                signs = [(str(index), since[index.phase], NEVER) for index in everything[queue] if index.phase in since]
                if not any(self.engine.store.count(signs, 1)):
                    stalled.append(queue)
        return stalled

    @cached_property
    def warnings(self) -> list[str]:
        """About the store's server. They do not make it unhealthy."""
        return self.engine.store.warnings()

    @cached_property
    def held_lines(self) -> list[str]:
        """Sentences on the first few failed jobs that have others behind them in an ordered line."""
        store, kept = self.engine.store, [index for index in self.on(Phase.FAILED) if index.keep == FOREVER]
        jobs = (load_run(row) for index in kept[:HELD] for row in store.page(str(index), (-1, ""), NEVER, SPANS))
        failed = {job.places[0].id: job for job in jobs if isinstance(job, Task) and is_ordered(job)}
        lines = [row for row in (store.read(list(failed)) if failed else {}).values() if row.counts.open]
        lines.sort(key=lambda row: (-row.counts.open, row.id))
        found = [
            f"{failed[row.id]} has failed, and holds up {row.counts.open:,} more in its ordered line." for row in lines
        ]
        return found[:LINES] + ["More ordered lines are held up by failed jobs."] * (len(found) > LINES)

    def problems(self, max_wait: float | None = None, max_failed: int | None = None) -> list[str]:
        found = [f"No worker is taking jobs from the queue {queue}." for queue in self.stalled] + self.held_lines
        if max_wait is not None and (waited := self.waited(self.active())) > max_wait:
            found.append(f"A job has waited for {span(waited)}.")
        if max_failed is not None:
            indexes = self.of_flows(self.on(Phase.FAILED), False) or self.on(Phase.FAILED)
            failed = Count.sum(self.count(indexes, 0, max_failed + CAP).values())
            found += [f"Failed jobs: {failed}."] * (failed.number > max_failed)
        return found

    def on(self, *phases: Phase) -> list[Index]:
        return [index for index in self.firsts if index.phase in phases]

    def latest(self, indexes: list[Index], limit: int) -> list[Run]:
        rows = [row for index in indexes for row in self.engine.store.page(str(index), (NEVER, ""), 0, limit)]
        return [load_run(row) for row in heapq.nlargest(limit, rows, key=lambda row: row.due)]

    def chart(self) -> tuple[int, list[Bar]]:
        """A number of seconds, and the jobs that ended in them. It is shorter where counting would be slow."""
        indexes = self.of_flows(self.on(Phase.SUCCEEDED, Phase.FAILED), False)
        for window in WINDOWS:
            step = window * SECOND // BARS
            starts = [(self.now // step - back) * step for back in reversed(range(BARS))]
            counts = self.count(indexes, starts[0], CAP)
            indexes = [index for index, count in counts.items() if count.number]
            if not any(count.more for count in counts.values()):
                break
        cells = [(index, start) for index in indexes for start in starts if start + step > self.firsts[index]]
        numbers = self._ask([(str(index), start, start + step) for index, start in cells], CAP)
        bars = {start: Bar(moment(start), 0, 0) for start in starts}
        for (index, start), number in zip(cells, numbers, strict=True):
            bars[start].failed += number * (index.phase is Phase.FAILED)
            bars[start].succeeded += number * (index.phase is Phase.SUCCEEDED)
        return window, list(bars.values())


def is_own(task: str) -> bool:
    """Flows and housekeeping are listed as tasks of the library."""
    return task.startswith("celery_idem.")


def lane_of(index: Index) -> Lane:
    return Lane.parse(index.lane)


def grouped(indexes: Iterable[Index], name: Callable[[Index], str]) -> dict[str, list[Index]]:
    groups = defaultdict(list)
    for index in indexes:
        groups[name(index)].append(index)
    return dict(sorted(groups.items(), key=lambda item: (is_own(item[0]), item[0])))
