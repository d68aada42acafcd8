"""A workflow's recorded calls, and which of them a call of this pass is.

A call's slot is made from its subject (a task, event or function), from what tells it from that subject's other
calls, and from its number among equal calls. Its position plays no part in that, so a deploy may move it.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from math import inf

from ..errors import DamagedRecord, FlowError
from ..machine.transaction import list_parts
from ..model.interests import Member, load_member
from ..model.keys import digest
from ..model.rows import MEMBER_STATES
from ..model.workflows import CALL, MOST_CALLS, Call, Workflow, load_call
from ..stores import Part, Store

SLEEP = "sleep()"
_SUBJECT = 10  # The length of the subject's share of a slot's name.
_READS = 5


def read_parts(store: Store, flow: Workflow) -> list[Part]:
    """Its calls in order. A step that is revived between two of the queries can be missed, so they are counted."""
    counted = (*flow.counts[:4], flow.size - flow.counts.members)
    tags = [tag for tag, count in zip((*MEMBER_STATES, CALL), counted, strict=True) if count]
    for _ in range(_READS):
        if len(parts := list_parts(store, flow.id, tags, -1, flow.size)) == flow.size:
            return parts
        tags = [*MEMBER_STATES, CALL]
    raise DamagedRecord(f"{flow} has lost some of its {flow.size} recorded calls, so it cannot be replayed")


def load_entry(part: Part) -> Member | Call:
    return load_call(part.data) if part.tag == CALL else load_member(part.data)


@lru_cache(4096)
def _prefix(subject: str) -> str:
    return digest(subject)[:_SUBJECT]


class Journal:
    def __init__(self, flow: Workflow, parts: list[Part]) -> None:
        self.size, self.inserted = flow.size, flow.inserted
        self.entries = {part.name: load_entry(part) for part in parts}
        self.positions = {part.name: part.position for part in parts}
        # Until a pass has raised Cancelled, the calls of the handler are not ahead of it.
        self.horizon = inf if flow.interrupted is None else flow.interrupted
        self._flow = flow
        self._numbers: Counter[str] = Counter()
        self._matched: set[str] = set()
        self._unmatched: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self._passed = self._previous = -1
        for part in parts:
            if not any(first <= part.position < end for first, end in flow.abandoned):
                self._unmatched[part.name[:_SUBJECT]][part.position] = part.name

    def learn(self, part: Part) -> None:
        self.entries[part.name], self.positions[part.name] = load_entry(part), part.position

    def match(self, subject: str, call: str, guarded: bool = True) -> str:
        """The call's slot, which is in `entries` if the call is recorded. Raises if it may be a changed old one."""
        prefix, slot = _prefix(subject), ""
        while not slot or slot in self._matched:
            self._numbers[name := prefix + call] += 1
            slot = prefix + digest(name, str(self._numbers[name]))[:24]
        unmatched = self._unmatched[prefix]
        if slot not in self.entries and subject == SLEEP and self._previous + 1 < self.horizon:
            slot = unmatched.get(self._previous + 1, slot)  # Only its time has changed, and the recorded one holds.
        if slot in self.entries:
            self._previous = position = self.positions[slot]
            unmatched.pop(position, None)
            if self.inserted is None or position < self.inserted:
                self._passed = max(self._passed, position)
        elif guarded and self._is_ahead_of(unmatched):
            raise FlowError(
                f"{self._flow} calls {subject} with other arguments than it did on an earlier pass, which would "
                "repeat that work. Get a value that changes, such as the time or a query's result, with remember(). "
                "If a deploy has changed the call, restore it and retry the workflow."
            )
        self._matched.add(slot)
        return slot

    def add(self, slot: str) -> int:
        """Give a new call its position."""
        if self.size >= MOST_CALLS:
            raise FlowError(
                f"{self._flow} makes more than {MOST_CALLS:,} calls in one run. "
                "Put many jobs into a Batch, or have the workflow send itself with .delay() and return."
            )
        if self.inserted is None and any(map(self._is_ahead_of, self._unmatched.values())):
            self.inserted = self.size
        self.positions[slot] = self._previous = self.size
        self.size += 1
        if self.inserted is None:
            self._passed = self._previous
        return self._previous

    def _is_ahead_of(self, unmatched: dict[int, str]) -> bool:
        """A recorded call that the pass has gone past was dropped by a deploy. Any other may be yet to come."""
        return any(self._passed < position < self.horizon for position in unmatched)
