"""How long each task's latest successes waited and ran, and how many calls they have answered since."""

from math import ceil

from msgspec import Struct

from ..model.rows import SECOND, Phase
from ..model.runs import Task
from .overview import Overview, grouped, is_own, lane_of
from .words import span

SAMPLE = 100


class Spread(Struct):
    """In seconds."""

    median: float
    p95: float

    def __str__(self) -> str:
        return f"{span(self.median)} / {span(self.p95)}"


class Timing(Struct):
    task: str
    sample: int
    wait: Spread | None  # From when a job was due to its first attempt.
    run: Spread | None  # Of the attempt that succeeded.
    skipped: int


def timings(overview: Overview) -> list[Timing]:
    found = []
    for task, indexes in grouped(overview.on(Phase.SUCCEEDED), lambda index: lane_of(index).task).items():
        runs = [] if is_own(task) else [run for run in overview.latest(indexes, SAMPLE) if isinstance(run, Task)]
        waits = [run.started - (run.due_at or run.sent_at) for run in runs if run.started]
        took = [last.took for run in runs for last in run.history[-1:] if not (last.error or run.has_members)]
        if runs:
            found.append(Timing(task, len(runs), _spread(waits), _spread(took), sum(run.skipped for run in runs)))
    return found


def _spread(times: list[int]) -> Spread | None:
    times = sorted(times)
    return Spread(*(max(0, times[ceil(len(times) * share) - 1]) / SECOND for share in (0.5, 0.95))) if times else None
