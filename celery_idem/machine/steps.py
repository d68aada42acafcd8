"""How a flow keeps the specs of its steps: in its row if they are few, and otherwise in parts."""

from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from ..model.runs import Chain, Flow
from ..model.specs import JobSpec, load_specs
from ..model.stored import encode
from ..stores import Part
from .transaction import Transaction

INLINE = 4000
GROUP_PAGE = 250


def assign(tx: Transaction, flow: Flow, steps: tuple[JobSpec, ...]) -> None:
    flow.size, flow.steps = len(steps), ()
    if isinstance(flow, Chain):
        flow.undos = tuple(position for position, step in enumerate(steps) if step.undo)
    if len(steps) < 50 and len(encode(steps)) <= INLINE:
        flow.steps = steps
        return
    size = _page_size(flow)
    for first in range(0, len(steps), size):
        tx.put(Part(flow.id, f"steps{first}", "", 0, encode(steps[first : first + size])))


def _page_size(flow: Flow) -> int:
    return 1 if isinstance(flow, Chain) else GROUP_PAGE


def reader(tx: Transaction, flow: Flow) -> Callable[[int], JobSpec]:
    """Gives the step at a position."""
    if flow.steps:
        return flow.steps.__getitem__
    size, page = _page_size(flow), cache(lambda first: load_specs(tx.part_data(flow.id, f"steps{first}")))
    return lambda position: page(position - position % size)[position % size]


def every(tx: Transaction, flow: Flow) -> tuple[JobSpec, ...]:
    if not flow.steps:
        tx.load_parts(flow.id, (f"steps{first}" for first in range(0, flow.size, _page_size(flow))))
    return tuple(map(reader(tx, flow), range(flow.size)))


def renew(tx: Transaction, flow: Flow, spec: JobSpec) -> None:
    """Take the steps of the send that resumes a flow. They have the same keys, but not always the same calls."""
    if not spec.steps or len(spec.steps) != flow.size:
        return
    steps, old = [replace(step, undo=None) for step in spec.steps], reader(tx, flow)
    for position in flow.undos if isinstance(flow, Chain) else ():
        steps[position].undo = spec.steps[position].undo or old(position).undo
    assign(tx, flow, tuple(steps))
