"""Draws reports in a terminal. Every string goes through `plain`, and none is read as markup."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import astuple
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from ..model.rows import FAILURE, PENDING, RETRY, STARTED, SUCCESS
from ..model.runs import Flow, Run
from . import lists
from .causes import Cause
from .details import Details
from .effects import Effect
from .lists import Line
from .overview import Overview, Tally
from .timeline import Event
from .timings import Timing
from .tree import Node
from .words import ORDER
from .workflows import Story

BAR = 30  # Characters.
COLOURS = {PENDING: "cyan", STARTED: "blue", RETRY: "yellow", SUCCESS: "green", FAILURE: "red"}


def plain(text: str) -> str:
    """Spell out escape codes and whatever else a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _text(text: object, style: str = "", limit: int = 0) -> Text:
    text = str(text).replace("\n", " ") if limit else str(text)
    return Text(plain(f"{text[:limit]}..." if 0 < limit < len(text) else text), style)


def _state(state: str) -> Text:
    return _text(state, COLOURS.get(state, "dim"))


def _console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=240)  # So that a row stays one line for grep.


def _table(titles: Sequence[str], rows: Sequence[Sequence[Text]], numbers: Sequence[str] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(title, justify="right" if title in numbers else "left", overflow="fold", no_wrap=title == "Id")
    for row in rows:
        table.add_row(*row)
    if rows:
        _console().print(table, "")


def say(*texts: str, style: str = "") -> None:
    for text in filter(None, texts):
        _console().print(_text(text, style), soft_wrap=True)


def overview(report: Overview, problems: Sequence[str], causes: Sequence[Cause], timings: Sequence[Timing]) -> None:
    def row(tally: Tally, note: str = "") -> list[Text]:
        counts = (_text(n, COLOURS.get(state, "") if n.number else "dim") for state, n in tally.counts.items())
        return [_text(tally.name + note), *counts, _text(tally.waited)]

    numbers = (*ORDER, "Oldest", "Jobs")
    _table(("Queue", *ORDER, "Oldest"), [row(tally) for tally in report.queues], numbers)
    _table(("Task", *ORDER, "Oldest"), [*map(row, report.tasks), row(report.total, "All but flows")], numbers)
    times = [[_text(cell or "") for cell in (t.task, t.sample, t.wait, t.run, t.skipped)] for t in timings]
    titles = ("Task", "Latest successes", "Wait: median / 95%", "Run: median / 95%", "Calls skipped")
    _table(titles, times, titles[1:])
    for title, flows in (("Task", False), ("Flow", True)):
        rows = [[_text(c.count), _state(c.state), _text(c.task), _errors(c)] for c in causes if c.flow == flows]
        _table(("Jobs", "State", title, "Error"), rows, numbers)
    say(*(f"Paused: {task}" for task in report.paused), *report.warnings, style="yellow")
    say(*problems or ["No queue is stalled."], style="red" if problems else "green")


def _errors(cause: Cause) -> Text:
    if len(cause.messages) < 2 and not cause.others:
        return _text(cause.messages[0].text if cause.messages else cause.error, limit=150)
    found = [_text(f"{each.count} of the latest {cause.sample}: {each.text}", limit=150) for each in cause.messages]
    return Text("\n").join(found + [_text(f"{cause.others} with other messages", "dim")] * bool(cause.others))


def _named(job: Line | None) -> str:
    return f"{job.task} {job.id} {'UNDONE' if job.undone else job.state}" if job else ""


def timeline(events: Sequence[Event], note: str) -> None:
    rows = [
        [
            _text(f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}"),
            _text(event.job.id[:8]),
            _text(f"{event.job.task}({event.job.arguments})", limit=70),
            _text(event.what + (f" {event.other.task} {event.other.id[:8]}" if event.other else "")),
            _text(event.detail, limit=90),
        ]
        for event in events
    ]
    _table(("Time", "Id", "Job", "What", "Detail"), rows)
    say(note if events else "No jobs match.")


def effect(foreseen: Effect) -> Iterator[str]:
    """The lines of a question."""
    yield from foreseen.notes
    yield from (f"{count} left alone: {reason}" for reason, count in Counter(foreseen.skipped.values()).items())
    if foreseen.stops > foreseen.changed:
        yield f"This stops {foreseen.stops:,} jobs."
    for title, steps in foreseen.lists:
        notes = [f" ({count:,}: {note})" for note, count in steps.notes.items() if steps.unnamed]
        yield f"{title}: {steps.count:,}{''.join(notes)}"
        yield from (f"  {s.task}({s.arguments[:80]})" + f": {s.note}" * bool(s.note) for s in steps.named)


def lines(found: Sequence[Line], note: str = "") -> None:
    rows = [
        [
            _text(job.id),
            _state("UNDONE" if job.undone else job.state),
            _text(job.when),
            _text(f"{job.task}({job.arguments})", limit=90),
            _text(job.error, limit=80),
        ]
        for job in found
    ]
    _table(("Id", "State", "When", "Job", "Error"), rows)
    say(note if found else "No jobs match.")


def _with_bar(progress: lists.Progress) -> str:
    if not progress.total:
        return str(progress)
    filled = min(BAR, int(BAR * progress.done / progress.total))
    return f"[{'#' * filled:.<{BAR}}] {progress}"


def details(found: Details, failed: Sequence[Line], story: Story | None = None) -> None:
    job, status = found.job, found.status
    facts = {
        "Job": job.id,
        "Task": job.task,
        "State": f"{job.state}, {job.when}",
        "Why": found.why,
        "Progress": job.progress and _with_bar(job.progress),
        "Scope": job.scope,
        "Queue": job.queue,
        "Arguments": job.arguments,
        "Result": found.result,
        "Error": job.error,
        "Duplicates": found.duplicates,
        "Members": status and "{succeeded:,} of {total:,} succeeded, {failed:,} failed".format(**status),
        "Calls skipped": found.skipped,
        "Failed step": _named(found.failed_step),
        "Waits for": "\n".join(map(_named, found.waits_for)),
        "Sent by": _named(found.sender),
        "Flows": " ".join(flow.id for flow in found.flows),
        "Undone by": _named(found.undo),
        "Undoes": _named(found.undoes),
        "Next run": _named(found.successor),
        "Batches": " ".join(batch.id for batch in found.batches),
    }
    grid = Table.grid("", "", padding=(0, 2))
    grid.columns[1].overflow = "fold"
    for name, value in facts.items():
        if value:
            grid.add_row(_text(name, "bold"), _text(value, COLOURS.get(job.state, "") if name == "State" else ""))
    _console().print(grid, "")
    if found.tree and found.tree.members:
        _console().print(_tree(found.tree), "")
    if story:
        say(f"{story.earlier:,} earlier calls are left out." if story.earlier else "", style="dim")
        calls = [
            [
                _text(call.number),
                _text(call.call, limit=90),
                _state(call.state),
                _text(call.outcome, limit=80),
                _text(call.id),
            ]
            for call in story.calls
        ]
        _table(("#", "Call", "State", "Outcome", "Id"), calls, ["#"])
    attempts = [(f"{a.ended.astimezone():%Y-%m-%d %H:%M:%S}", a.took, a.worker, a.error) for a in found.history]
    _table(("Attempt ended", "Took", "Worker", "Error"), [list(map(_text, row)) for row in attempts])
    if failed:
        lines(failed)
    say(found.traceback)


def _tree(node: Node) -> Tree:
    tree = Tree(Text(" ").join([_text(node.task), _state(node.state), _text("undone " * node.undone + node.id, "dim")]))
    if node.earlier:
        tree.add(_text(f"{node.earlier:,} earlier", "dim"))
    tree.children += map(_tree, node.members)
    if node.later:
        tree.add(_text(f"{node.later:,} more", "dim"))
    return tree


@contextmanager
def progress(hidden: bool) -> Iterator[Callable[[Run], None]]:
    """Yields a function that draws a record's progress."""
    label = TextColumn("{task.description}", markup=False)
    with Progress(label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), console=Console(quiet=hidden)) as bar:
        task = bar.add_task("")

        def draw(job: Run) -> None:
            counts = job.counts
            done, total = (counts.members - counts.open, job.size) if isinstance(job, Flow) else (int(job.ended), 1)
            amounts = astuple(reported) if (reported := lists.progress(job)) else (done, total)
            text = f"{job.task} {job.state}" + f", {counts.failed:,} failed" * bool(counts.failed)
            bar.update(task, description=plain(text), completed=amounts[0])
            bar.tasks[0].total = amounts[1]  # `update` cannot set it to unknown.

        yield draw


@contextmanager
def stages(hidden: bool) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function that draws what is being done, and how much of it."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(quiet=hidden, stderr=True), transient=True) as bar:
        task = bar.add_task("")
        yield lambda text, done, total: bar.update(task, description=text, completed=done, total=total)
