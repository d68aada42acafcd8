"""What a workflow makes of a spec that it asks for: its subject, whether it is a repeat, and its headers."""

from collections.abc import Iterator
from typing import Any

from ..errors import BadArguments
from ..model import codec
from ..model.headers import ALIAS, PROPERTIES
from ..model.rows import Lane
from ..model.runs import Run
from ..model.specs import JobSpec, Kind
from .calls import BEAT, add_headers
from .execution import Execution

# The headers that describe one job's own message, and so are not handed down.
_OWN = {"argsrepr", "kwargsrepr", "shadow", "ignore_result", "parent_id", "periodic_task_name", BEAT, ALIAS, PROPERTIES}


def subject(spec: JobSpec) -> str:
    """The task, or for a flow the tasks in it. A group of more members of one task is still the same subject."""
    if not spec.steps:
        return Lane.parse(spec.lane).task
    return f"{spec.kind.value}({', '.join(dict.fromkeys(map(subject, spec.steps)))})"


class Asked:
    """The keyed jobs that a pass has asked for, also inside flows."""

    def __init__(self, flow: Run) -> None:
        self._flow = flow
        self._slots: dict[str, str] = {}
        self._failed: set[str] = set()

    def add(self, slot: str, spec: JobSpec) -> None:
        for job in _keyed(spec):
            if self._slots.get(job.key, slot) != slot and self._slots[job.key] not in self._failed:
                raise BadArguments(
                    f"{self._flow} asks twice for the same job of {subject(job)}. Skipping it would lose a step, and "
                    "running it may repeat an effect. Add an argument that tells the two apart, such as the number "
                    "of the round, or give the task ttl=0 or the key PER_CALL."
                )
            self._slots[job.key] = slot

    def failed(self, slot: str) -> None:
        self._failed.add(slot)


def _keyed(spec: JobSpec) -> Iterator[JobSpec]:
    is_empty_flow = not (spec.args or spec.steps)
    if spec.ttl != 0 and not (spec.partial or is_empty_flow):
        yield spec
    for step in spec.steps:
        yield from _keyed(step)


def hand_down(sender: Execution, spec: JobSpec) -> None:
    """Hand the workflow's headers down, and show tracing libraries the send. A replayed call gets none of this."""
    for inner in (*spec.steps, *(spec.callbacks or {}).values(), *filter(None, [spec.undo])):
        hand_down(sender, inner)
    if spec.kind in (Kind.TASK, Kind.WORKFLOW):
        handed, own = _read(sender.job.headers), _read(spec.headers)
        headers = {name: value for name, value in handed.items() if name not in _OWN} | own
        args, kwargs = sender.engine.decode(spec.args)
        add_headers(sender.engine.app, spec, args, kwargs, {"headers": headers})


def _read(headers: str) -> dict[str, Any]:
    return codec.loads(headers) if headers else {}
