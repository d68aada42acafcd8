"""A flow of any size as a small tree, drawn round its failure or its current step."""

from itertools import islice

from msgspec import Struct

from ..machine import steps
from ..machine.transaction import MissingPart, list_parts
from ..model.rows import FAILURE, MEMBER_STATES, PENDING, REVOKED, SUCCESS, Lane
from ..model.runs import Batch, Chain, Flow, Run, Task
from ..model.specs import JobSpec
from ..runtime.engine import Engine
from ..stores import Part
from .lists import DEPTH, runs_of

WIDTH = 10  # Members drawn of one flow.
NODES = 80  # Beyond this many, nested flows are drawn closed.
UNSENT = "UNSENT"


class Node(Struct):
    task: str
    kind: str
    state: str
    id: str = ""  # Empty if there is no record to open.
    members: "list[Node]" = []
    earlier: int = 0  # How many members are left out, before and after those.
    later: int = 0
    undone: bool = False


def size_of(flow: Run) -> int:
    return flow.size if isinstance(flow, Flow) else flow.counts.members


class Tree:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._room = engine, NODES

    def node(self, record: Run, depth: int = 0) -> Node:
        node = Node(record.task, record.kind.value, record.state, record.id if record.version else "")
        node.undone = isinstance(record, Task) and record.undone
        if not record.has_members or self._room <= 0 or depth > DEPTH:
            return node
        store, parts = self._engine.store, list[Part]()
        if isinstance(record, Chain):
            node.earlier = max(0, min(record.cursor - 1 - WIDTH // 2, record.size - WIDTH))
            parts = list_parts(store, record.id, MEMBER_STATES, node.earlier - 1, WIDTH)
        elif not isinstance(record, Batch):
            # What went wrong comes first in the choice of the few that are drawn.
            states = (FAILURE, PENDING, REVOKED, SUCCESS)
            wanted = (part for state in states for part in store.tagged(record.id, state, -1, WIDTH))
            parts = sorted(islice(wanted, WIDTH), key=lambda part: part.position)
        self._room -= len(parts)
        node.members = [self.node(member, depth + 1) for member in runs_of(self._engine, parts)]
        if isinstance(record, Chain):
            positions = range(node.earlier + len(parts), min(node.earlier + WIDTH, record.size))
            node.members += [self._unsent(step, depth + 1) for step in self._steps(record, positions)]
        node.later = size_of(record) - node.earlier - len(node.members)
        return node

    def _steps(self, chain: Chain, positions: range) -> list[JobSpec]:
        try:
            return self._engine.transact(lambda tx: list(map(steps.reader(tx, chain), positions))).value
        except MissingPart:
            return []

    def _unsent(self, step: JobSpec, depth: int) -> Node:
        self._room -= 1
        drawn = step.steps[:WIDTH] if self._room > 0 and depth <= DEPTH else ()
        inner = [self._unsent(member, depth + 1) for member in drawn]
        return Node(
            Lane.parse(step.lane).task, step.kind.value, UNSENT, members=inner, later=len(step.steps) - len(inner)
        )
