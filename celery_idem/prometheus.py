"""A Prometheus collector. It reads the store on each scrape, so one process reports for all workers."""

from collections.abc import Iterable, Iterator

from celery import Celery
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from .errors import StoreUnavailable
from .model.rows import ENDED, SECOND, STATES, Index, Phase
from .ops.overview import Overview, lane_of
from .ops.timings import timings
from .runtime.background import log
from .runtime.engine import Engine

RECENT = 300
_GAUGES = {
    "up": ("1 if the store answered", ()),
    "jobs": ("Jobs that have not ended, and failed ones", ("task", "queue", "state")),
    "failed_jobs": ("Failed jobs by the class of their error", ("task", "error")),
    "recent_jobs": ("Jobs that ended in the last five minutes", ("task", "queue", "state")),
    "oldest_waiting_seconds": ("How long a job has been due without starting", ("task", "queue")),
    "wait_seconds": ("How long the task's latest successes waited for their first attempt", ("task", "quantile")),
    "run_seconds": ("How long the task's latest successes ran", ("task", "quantile")),
    "skipped_calls": ("Calls that the task's latest successes have answered, as they were remembered", ("task",)),
    "task_paused": ("1 if the task is paused", ("task",)),
    "queue_stalled": ("1 if jobs are due and no worker takes them", ("queue",)),
}


class JobCollector(Collector):
    """Register it once: `prometheus_client.REGISTRY.register(JobCollector(app))`."""

    def __init__(self, app: Celery | None = None) -> None:
        self._app = app

    def describe(self) -> Iterable[GaugeMetricFamily]:
        # Without this, registering would read the store.
        return _families().values()

    def collect(self) -> Iterable[GaugeMetricFamily]:
        values: dict[tuple[str, tuple[str, ...]], float] = {}
        try:
            for name, labels, value in _samples(Overview(Engine.of(self._app))):
                values[name, labels] = values.get((name, labels), 0) + value
        except StoreUnavailable as error:
            log.warning("Cannot collect metrics: %s", error)
            values = {("up", ()): 0}
        families = _families()
        for (name, labels), value in values.items():
            families[name].add_metric(labels, value)
        return families.values()


def _families() -> dict[str, GaugeMetricFamily]:
    return {name: GaugeMetricFamily(f"celery_idem_{name}", text, labels=keys) for name, (text, keys) in _GAUGES.items()}


def _samples(overview: Overview) -> Iterator[tuple[str, tuple[str, ...], float]]:
    """Those with equal names and labels are to be added up."""
    yield "up", (), 1
    kept = [phase for phase in STATES if phase not in (Phase.SUCCEEDED, Phase.CANCELLED)]
    for index, count in overview.count(overview.on(*kept), 0, None).items():
        yield "jobs", (*lane_of(index)[:2], STATES[index.phase]), count.number
        if index.phase is Phase.FAILED:
            yield "failed_jobs", (lane_of(index).task, index.error), count.number
    for index, count in overview.count(overview.on(*ENDED), overview.now - RECENT * SECOND, None).items():
        yield "recent_jobs", (*lane_of(index)[:2], STATES[index.phase]), count.number
    lanes: dict[tuple[str, str], list[Index]] = {}
    for index in overview.firsts:
        lanes.setdefault(lane_of(index)[:2], []).append(index)
    for lane, indexes in lanes.items():
        yield "oldest_waiting_seconds", lane, overview.waited(indexes)
        # Zeros, so that a series does not vanish when its last job moves on.
        yield from (("jobs", (*lane, STATES[phase]), 0) for phase in kept)
    for timing in timings(overview):
        yield "skipped_calls", (timing.task,), timing.skipped
        for name, spread in (("wait_seconds", timing.wait), ("run_seconds", timing.run)):
            if spread:
                yield from ((name, (timing.task, "0.5"), spread.median), (name, (timing.task, "0.95"), spread.p95))
    for task in {task for task, _ in lanes}.union(overview.paused):
        yield "task_paused", (task,), task in overview.paused
    for queue in {queue for _, queue in lanes if queue}:
        yield "queue_stalled", (queue,), queue in overview.stalled
