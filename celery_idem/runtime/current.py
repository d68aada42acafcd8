"""The job that the calling code runs in."""

import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ..compat import internals
from ..errors import Cancelled, IdemError
from ..model.keys import digest
from ..model.rows import SECOND
from ..model.runs import Task
from ..model.specs import JobSpec
from . import forks
from .calls import Numbering, always_new

if TYPE_CHECKING:
    from .execution import Execution

running: ContextVar["Execution | None"] = ContextVar("running", default=None)
# While a worker runs jobs here: how many its process can run at once.
slots: ContextVar[int] = ContextVar("slots", default=0)
# The attempts that this process's worker is making, each with its `slots`. A thread that a body starts has neither.
in_process: "dict[Execution, int]" = {}


class Calls:
    """Numbers equal PER_CALL calls, so that a sender's next attempt gives each the key it had before."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._seen: dict[int, int] = {}
        self._lock = threading.Lock()

    @staticmethod
    def of(job: Task) -> "Calls":
        seed = job.calls or job.seed
        return Calls(digest(seed, str(job.fresh_starts)) if job.fresh_starts else seed)

    def __call__(self, call: str) -> str:
        short = int(call[:14], 16)  # A million of these have to fit in memory. A collision only skips a number.
        with self._lock:
            number = self._seen[short] = self._seen.get(short, 0) + 1
        return digest(self._scope, call, str(number))


def numbering() -> Numbering:
    run = running.get()
    return run.calls if run else _in_a_thread if in_process else always_new


def note_sender(spec: JobSpec) -> None:
    """Say which job sends this, if any. One that sends its own key is asking for one more run."""
    if sender := running.get():
        spec.parent, spec.repeats_since = sender.job.id, _repeats_since(sender.job, sender.engine.settings.lease)
        spec.second_try = sender.job.second_try
        if spec.key == sender.job.key:
            spec.outdates = sender.job.id
        for step in spec.steps:
            note_sender(step)


def _repeats_since(job: Task, lease: float) -> int:
    """When the sender's first attempt began, if this is a later one. It must not lose an error that it was told."""
    first = job.due - round(lease * SECOND) <= job.started
    return 0 if first or (job.error and job.error.is_a(Cancelled)) else job.started


def thread_starters() -> "dict[Execution, int]":
    """A call from outside any job, while a job is running, is most likely from a thread that its body started."""
    known = not in_process or slots.get() or internals.worker_task() or forks.is_own_thread()
    if known or threading.current_thread() is threading.main_thread():
        return {}
    return dict(reversed(list(in_process.items())))  # A step that runs inside its workflow's pass comes first.


def _in_a_thread(call: str) -> str:
    for run, at_once in thread_starters().items():
        if at_once == 1:
            return run.calls(call)
        raise IdemError(
            f"A thread sent a PER_CALL call while {run.job} was running, in a pool that runs several jobs in one "
            "process. A retry would send it again. Start the thread's work with contextvars.copy_context().run, "
            "or give the call an idempotency_key."
        )
    return always_new(call)
