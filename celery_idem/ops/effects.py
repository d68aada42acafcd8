"""What an action comes to, read from its transaction: a preview before it is confirmed, and the real one after."""

from msgspec import Struct, field

from ..machine import members, steps
from ..machine.transaction import MissingPart, Transaction
from ..model import rows
from ..model.interests import load_member
from ..model.rows import SUCCESS, Lane, Phase
from ..model.runs import Chain, Group, Run, Task
from ..model.specs import JobSpec
from ..model.workflows import Workflow
from ..runtime.engine import Engine
from .lists import DEPTH
from .masks import Shown, planned_call
from .words import jobs, number_of

NAMED = 12
AHEAD = 100  # The steps of one chain that are looked at. Any others are only counted.
UNDONE, REVOKED, UNKNOWN, UNDO = "it was undone", "it was revoked", "it may have had its effect", "an undo"


class Step(Struct):
    task: str
    arguments: str
    note: str = ""  # Why running it is no matter of course.


class Steps(Struct):
    count: int = 0
    named: list[Step] = []  # Those with a note come first.
    notes: dict[str, int] = {}  # How many have each, named or not.

    def add(self, step: Step) -> None:
        self.count += 1
        if step.note:
            self.notes[step.note] = self.notes.get(step.note, 0) + 1
        self.named = sorted([*self.named, step], key=lambda step: not step.note)[:NAMED]

    @property
    def unnamed(self) -> int:
        return self.count - len(self.named)


class Effect(Struct):
    changed: int = 0  # Of the jobs that were picked.
    skipped: dict[str, str] = {}  # The ids of the others, with the reason.
    starts: Steps = field(default_factory=Steps)
    later: Steps = field(default_factory=Steps)
    dropped: Steps = field(default_factory=Steps)
    stops: int = 0
    tasks: set[str] = set()  # Of the jobs that start.
    notes: list[str] = []
    keys: set[str] = set()  # Two previews that revive one flow must not count its steps twice.

    @property
    def is_routine(self) -> bool:
        """No more runs than was picked, and nothing that someone or something had stopped."""
        noted = self.starts.notes or self.later.notes
        return not (noted or self.notes or self.starts.count > self.changed)

    @property
    def lists(self) -> list[tuple[str, Steps]]:
        found = [("Will run now", self.starts), ("Will run after that", self.later), ("Will never run", self.dropped)]
        return [(title, steps) for title, steps in found if steps.count]

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < NAMED:
            self.notes.append(text)


def observe(engine: Engine, tx: Transaction, effect: Effect) -> None:
    """Add what a decision has set in motion, once its flows have been advanced."""
    written = [run for run in tx.written() if isinstance(run, Run)]
    undone = {run.key for run in written if isinstance(run, Task) and run.undo}
    for run in written:
        old = tx.before(run.id, Run)
        revived = not old or old.ended
        if not run.ended and run.key in effect.keys:
            continue
        if run.revoked or run.phase is Phase.CANCELLED:
            effect.stops += bool(old and not (old.revoked or old.phase is Phase.CANCELLED or run.has_members))
        elif run.ended:
            continue
        elif isinstance(run, Chain):
            if not run.cause and (revived or (old and old.counts != run.counts)):
                _add_steps(engine, tx, run, run.cursor, effect.later)
        elif isinstance(run, Group):
            if run.cursor is not None:  # It sends its members again a page at a time.
                effect.starts.count += run.counts.failed + run.counts.cancelled
                if run.counts.cancelled:
                    effect.note(f"{jobs(run.counts.cancelled)} more in {run} had been revoked, and will run too.")
        elif (isinstance(run, Workflow) or not run.has_members) and (revived or (old and run.due < old.due)):
            effect.tasks.add(run.task)
            effect.starts.add(Step(run.task, Shown(engine, run).call, _note(run, old, undone)))
            if old and isinstance(run, Workflow):
                _add_failed(engine, tx, run, effect.later, DEPTH)
    effect.keys.update(run.key for run in written if not run.ended)


def _add_failed(engine: Engine, tx: Transaction, flow: Run, found: Steps, depth: int) -> None:
    """What a workflow's next pass will send again, such as a chain that has refunded its charge."""
    if isinstance(flow, Chain):
        _add_steps(engine, tx, flow, max(0, flow.cursor - 1), found)
    for part in tx.tagged(flow.id, [rows.FAILURE, rows.REVOKED], -1, AHEAD) if depth else ():
        member = load_member(part.data)
        if member.withdrawn or not (run := tx.peek(member.awaited, Run)) or not run.ended or run.unknown:
            continue
        if run.has_members:
            _add_failed(engine, tx, run, found, depth - 1)
        elif not isinstance(flow, Chain):
            found.add(Step(run.task, Shown(engine, run).call, _note(run, run, set())))


def _note(run: Run, old: Run | None, undone: set[str]) -> str:
    if old and old.ended:
        return REVOKED if old.phase is Phase.CANCELLED else UNKNOWN * old.unknown
    return UNDO if isinstance(run, Task) and run.undoes else UNDONE * (run.key in undone)


def observe_dropped(engine: Engine, tx: Transaction, flow: Run, effect: Effect) -> None:
    """Add the members that a flow gives up when it is resolved."""
    if isinstance(flow, Chain):
        _add_steps(engine, tx, flow, max(0, flow.cursor - 1), effect.dropped)
    elif isinstance(flow, Group):
        effect.dropped.count += flow.size - flow.counts.succeeded


def _add_steps(engine: Engine, tx: Transaction, chain: Chain, first: int, found: Steps) -> None:
    end = min(chain.size, first + AHEAD)
    found.count += chain.size - end
    try:
        for position in range(first, end):
            before = members.member(tx, chain, position) if position < chain.reached else None
            if not before or before.state != SUCCESS or before.withdrawn:
                note = UNDONE if before and before.undo else REVOKED * bool(before and before.state == rows.REVOKED)
                _add_spec(engine, steps.reader(tx, chain)(position), note, found)
    except MissingPart:  # The chain will fail on it, by name.
        return


def _add_spec(engine: Engine, spec: JobSpec, note: str, found: Steps) -> None:
    for inner in spec.steps[:NAMED]:
        _add_spec(engine, inner, note, found)
    found.count += len(spec.steps[NAMED:])
    if not spec.steps:
        found.add(Step(Lane.parse(spec.lane).task, planned_call(engine, spec), note))


class Report(Struct):
    """What has been done so far, in figures. The dashboard carries it from one request to the next."""

    changed: int = 0
    starts: int = 0
    later: int = 0
    dropped: int = 0
    stops: int = 0
    left: dict[str, int] = {}  # How many jobs of a filter were left as they are, by reason.
    tasks: set[str] = set()

    def add(self, effect: Effect) -> None:
        self.changed, self.stops = self.changed + effect.changed, self.stops + effect.stops
        self.starts, self.later = self.starts + effect.starts.count, self.later + effect.later.count
        self.dropped, self.tasks = self.dropped + effect.dropped.count, self.tasks | effect.tasks

    def sentences(self, done: str, paused: list[str]) -> list[str]:
        said = [f"{done} {jobs(self.changed)}."]
        if self.starts and (self.later or self.starts != self.changed or done != "Retried"):
            said.append(f"{jobs(self.starts)} will run{f', and {self.later:,} more after that' * bool(self.later)}.")
        elif self.changed and not self.starts and done == "Retried":
            said.append("Nothing has to run again.")
        if self.stops > self.changed:
            said.append(f"That stops {jobs(self.stops)}.")
        if self.dropped:
            said.append(f"{number_of(self.dropped, 'step')} will never run.")
        said += [f"{task} is paused, so its jobs wait until it is resumed." for task in paused if task in self.tasks]
        return said + [f"Left {jobs(count)} alone: {reason}." for reason, count in self.left.items()]
