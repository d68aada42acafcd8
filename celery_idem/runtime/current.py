"""The job that the calling code runs in."""

from collections import Counter
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ..model.keys import digest
from ..model.specs import JobSpec
from .calls import Numbering, always_new

if TYPE_CHECKING:
    from .execution import Execution

running: ContextVar["Execution | None"] = ContextVar("running", default=None)


class Calls:
    """Numbers equal PER_CALL calls, so that a sender's next attempt gives each the key it had before."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._seen: Counter[int] = Counter()

    def __call__(self, call: str) -> str:
        short = int(call[:14], 16)  # A million of these have to fit in memory. A collision only skips a number.
        self._seen[short] += 1
        return digest(self._scope, call, str(self._seen[short]))


def numbering() -> Numbering:
    run = running.get()
    return run.calls if run else always_new


def note_sender(spec: JobSpec) -> None:
    """Say which job sends this, if any. One that sends its own key is asking for one more run."""
    if sender := running.get():
        spec.parent = sender.job.id
        if spec.key == sender.job.key:
            spec.outdates = sender.job.id
        for step in spec.steps:
            note_sender(step)
