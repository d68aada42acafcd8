"""Looks things up in the fenced store, and decides which ids its records get."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from ...errors import DamagedRecord
from ...model.codec import UNAVAILABLE
from ...model.keys import as_id, digest
from ...model.rows import FAILURE, MEMBER_STATES
from ...model.specs import Kind
from ...stores import Part
from ...stores.format1 import OldStore
from .format1 import GROUP_PAGE, STASHED, UNREADABLE, Member, Order, Record, Waiter, load, load_member

CACHED = 5000  # Records. A flow is looked up once for each of its members.


def run_id(key: str) -> str:
    """Of the run that is stored under a key. Format 1 handed the key out as its id."""
    return key and as_id(key)


def next_id(record: Record) -> str:
    return as_id(digest("next", record.run))


def past_id(run: str) -> str:
    """Of a run that was overwritten or pruned. It finds nothing, where its key's id could find another run."""
    return as_id(digest("past", run))


def request_id(key: str, stamp: str) -> str:
    return stamp and as_id(digest("request", key, stamp))


class Reader:
    """Without a store, it finds no records."""

    def __init__(self, store: OldStore | None) -> None:
        self._store = store
        self._records: dict[str, Record | None] = {}

    def load(self, keys: Iterable[str]) -> None:
        """Read records in one round trip."""
        if len(self._records) > CACHED:
            self._records.clear()
        if missing := [key for key in dict.fromkeys(keys) if key not in self._records]:
            self._records.update(dict.fromkeys(missing))
            self._records.update({row.id: load(row) for row in (self._store.read(missing) if self._store else ())})

    def record(self, key: str) -> Record | None:
        if key not in self._records:
            self.load([key])
        return self._records[key]

    def flow_of(self, waiter: Waiter) -> Record | None:
        flow = self.record(waiter.flow)
        return flow if flow and flow.run == waiter.run else None

    def parts(self, record: Record, names: list[str]) -> list[Part]:
        return self._store.parts(record.run, names) if self._store and names else []

    def _part(self, record: Record, name: str) -> str:
        return next((part.data for part in self.parts(record, [name])), "")

    def value(self, record: Record, name: str) -> str:
        """A record's `args` or `result`, wherever it is kept."""
        text: str = getattr(record, name)
        return (
            text if text != STASHED else self._part(record, name) or f"{UNAVAILABLE}Job {record.id} has lost its {name}"
        )

    def member(self, flow: Record, slot: str) -> Member | None:
        return load_member(self._part(flow, slot))

    def member_pages(self, flow: Record) -> Iterator[list[Part]]:
        """A flow's members, and then its undos."""
        assert self._store
        for tag, count in zip(MEMBER_STATES, flow.counts, strict=False):
            after = -1
            while count > 0 and (parts := self._store.tagged(flow.run, tag, after)):
                after, count = parts[-1].position, count - len(parts)
                yield parts
        for first in range(0, len(flow.undos), GROUP_PAGE):
            yield self.parts(flow, [f"undo{position}" for position in flow.undos[first : first + GROUP_PAGE]])

    def first_failed(self, flow: Record) -> list[Member]:
        """The member whose error a flow has, if any."""
        parts = self._store.tagged(flow.run, FAILURE, -1)[:1] if self._store and flow.error else []
        return [member for part in parts if (member := load_member(part.data))]

    def steps(self, flow: Record, first: int = 0, end: int | None = None) -> tuple[Order, ...]:
        """All of a flow's steps, or those of a chain between two positions."""
        if flow.steps:
            return flow.steps[first:end]
        size = 1 if flow.kind == "chain" else GROUP_PAGE
        return tuple(step for at in range(first, end or flow.size, size) for step in self._step_page(flow, at, size))

    def _step_page(self, flow: Record, first: int, size: int) -> Iterable[Order]:
        try:
            return msgspec.json.decode(self._part(flow, f"steps{first}"), type=tuple[Order, ...])
        except UNREADABLE:
            return (_lost_step(flow, position) for position in range(first, min(first + size, flow.size)))


def _lost_step(flow: Record, position: int) -> Order:
    """It fails when the flow reaches it, and so does each retry, as for a step that cannot take its argument."""
    error = (DamagedRecord.__name__, DamagedRecord.__module__, f"Job {flow.id} has lost its step {position}")
    step = Order(
        id=digest("lost", flow.run, str(position)), kind="group", lane=Kind.GROUP.lane, args="null", error=error
    )
    return replace(step, undo=replace(step, id=digest(step.id))) if position in flow.undos else step
