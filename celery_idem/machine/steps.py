"""How a flow keeps its steps: in its record if they are few, and otherwise in parts."""

from msgspec.structs import replace

from ..model.record import PENDING, SUCCESS, Kind, Order, Phase, Record, encode, load_member, load_orders
from ..stores import Part
from .txn import Moved, Txn

INLINE_STEPS = 4000
GROUP_PAGE = 250


def give_steps(tx: Txn, flow: Record, steps: tuple[Order, ...]) -> None:
    flow.size, flow.has_parts = len(steps), True
    flow.undos = tuple(position for position, step in enumerate(steps) if step.undo)
    if len(steps) < 50 and len(encode(steps)) <= INLINE_STEPS:
        flow.steps = steps
        return
    size = page_size(flow)
    for first in range(0, len(steps), size):
        tx.put(Part(flow.run, f"steps{first}", "", 0, encode(steps[first : first + size])))


def page_size(flow: Record) -> int:
    return 1 if flow.kind is Kind.CHAIN else GROUP_PAGE


def part_data(tx: Txn, flow: Record, name: str) -> str:
    if part := tx.part(flow, name):
        return part.data
    raise Moved(f"{flow} has lost its part {name!r}")


def steps_from(tx: Txn, flow: Record, position: int) -> tuple[Order, ...]:
    """The step at this position, and those stored with it that follow it."""
    if flow.steps:
        return flow.steps[position:]
    offset = position % page_size(flow)
    return load_orders(part_data(tx, flow, f"steps{position - offset}"))[offset:]


def renew_steps(tx: Txn, flow: Record, order: Order) -> None:
    """Take the steps of the send that resumes a flow. They have the same keys, but not always the same calls."""
    if order.kind is not flow.kind or flow.kind not in (Kind.CHAIN, Kind.GROUP) or len(order.steps) != flow.size:
        return
    steps = [replace(step, undo=None) for step in order.steps]
    for position in flow.undos:
        old, new = steps_from(tx, flow, position)[0], order.steps[position]
        part = tx.part(flow, str(position))
        # An undo has to fit the call that ran, for as long as that may still be undone.
        job = tx.get(load_member(part.data).job) if part else None
        stays = job and (job.unknown or (job.phase is Phase.CANCELLED and not job.expired))  # No send revives it.
        in_force = part and (stays or part.tag in (PENDING, SUCCESS) or position < (flow.undoing or 0))
        steps[position] = old if in_force else replace(new, undo=new.undo or old.undo)
    flow.steps = ()
    give_steps(tx, flow, tuple(steps))
    tx.save(flow)
