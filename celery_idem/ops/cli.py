"""The command `celery -A proj idem`."""

import json
import math
import re
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click
import msgspec

from ..api.lookup import get_job
from ..api.queries import Selection, find_jobs
from ..bridge import beat  # noqa: F401  (Celery loads this plugin for `celery beat` too.)
from ..errors import IdemError, StoreUnavailable
from ..model.rows import ENDED, FAILURE, Phase
from ..model.runs import Flow
from ..runtime.engine import Engine
from ..runtime.sweeper import sweep
from . import actions, details, lists, terminal, words, workflows
from .causes import causes
from .effects import Report
from .masks import showing_data
from .migrate.changed import changed_keys
from .migrate.command import migrate
from .overview import Overview
from .search import by_id, searched
from .timeline import TOLD, timeline
from .timings import timings

UNREACHABLE = 3
FORESIGHT = 10  # Seconds for finding out what an action by filter will do.
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
Command = Callable[..., None]


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with showing_data():  # Whoever can run this can read the store.
                return super().invoke(ctx)
        except IdemError as error:
            click.echo(f"Error: {terminal.plain(str(error))}", err=True)
            ctx.exit(UNREACHABLE if isinstance(error, StoreUnavailable) else 1)


@click.group(cls=Commands)
def idem() -> None:
    """See and mend idempotent jobs."""


def _engine() -> Engine:
    app = click.get_current_context().obj.app
    # This sets Django up too. A flow that an action moves on may need its next task.
    app.loader.import_default_modules()
    return Engine.of(app)


def duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text)):
        raise ValueError(f"{text!r} is not a duration such as 90s, 15m, 2h or 7d")
    return float(match[1]) * _UNITS[match[2]]


def when(text: str) -> float | datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00")) if "-" in text[1:] else duration(text)


def _filters(command: Command) -> Command:
    for option in (
        click.option("--search", help="An argument, as in order_id=42, or whole words of the arguments or error."),
        click.option("--since", type=when, help="A duration such as 2h, or an ISO date and time."),
        click.option("--error", help="The class of the error that they failed with."),
        click.option("--queue"),
        click.option("--state", type=click.Choice(words.ORDER, case_sensitive=False)),
        click.option("--task", help="A task's name, or a glob."),
    ):
        command = option(command)
    return command


def _select(engine: Engine, search: str | None, **filters: Any) -> Selection:
    return searched(find_jobs(**filters, app=engine.app), search or "")


_json = click.option("--json", "as_json", is_flag=True, help="Print JSON for scripts.")


def _print(as_json: bool, data: object, for_people: Callable[[], None]) -> None:
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(data)))
    else:
        for_people()


@idem.command()
@click.option("--max-wait", type=duration, help="Unhealthy if a job has been due for longer.")
@click.option("--max-failed", type=click.IntRange(0), help="Unhealthy if more jobs are in the state FAILURE.")
@_json
def status(max_wait: float | None, max_failed: int | None, as_json: bool) -> None:
    """Count jobs. Exits with 1 if unhealthy, and 3 if the store is away."""
    overview = Overview(_engine())
    problems = overview.problems(max_wait, max_failed)
    failures, times = causes(overview), timings(overview)
    data = {name: getattr(overview, name) for name in ("total", "flow_total", "queues", "tasks", "paused", "warnings")}
    data.update(problems=problems, causes=failures, timings=times)
    _print(as_json, data, lambda: terminal.overview(overview, problems, failures, times))
    click.get_current_context().exit(int(bool(problems)))


@idem.command("list")
@_filters
@click.option("--limit", type=click.IntRange(0), default=50, show_default=True, help="0 lists them all.")
@_json
def list_jobs(limit: int, as_json: bool, **filters: Any) -> None:
    """List jobs, latest first."""
    engine = _engine()
    runs, more = lists.first(_select(engine, **filters), limit or None)
    found = [lists.line(engine, run) for run in runs]
    _print(as_json, found, lambda: terminal.lines(found, "There are more; see --limit." if more else ""))


@idem.command("timeline")
@click.argument("search")
@_json
def show_timeline(search: str, as_json: bool) -> None:
    """Tell what has happened to the jobs that a search finds, such as order_id=42, and to their flows."""
    engine = _engine()
    runs, more = lists.first(_select(engine, search), TOLD)
    events = timeline(engine, runs)
    note = f"More jobs match. These are the latest {TOLD}." if more else ""
    _print(as_json, events, lambda: terminal.timeline(events, note))


@idem.command()
@click.argument("id")
@_json
def show(id: str, as_json: bool) -> None:
    """Show all that is known of a job."""
    engine = _engine()
    record, found = details.details(engine, id)
    failed = lists.members(engine, record, FAILURE)[0] if record.counts.failed else []
    story = workflows.story(engine, record)
    data = {**msgspec.structs.asdict(found), "failed_members": failed, "workflow": story}
    _print(as_json, data, lambda: terminal.details(found, [] if story else failed, story))


@idem.command()
@click.argument("id")
@click.option("--arguments", default="{}", help="The event's arguments besides its key, as a JSON object.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@_json
def publish(id: str, arguments: str, yes: bool, as_json: bool) -> None:
    """Publish the event that a workflow waits for. Its subscribers get it too."""
    engine = _engine()
    story = workflows.story(engine, flow := by_id(engine, id))
    waiting = story.waiting if story else None
    if waiting and waiting.event and not yes:
        click.confirm(terminal.plain(f"Publish {waiting.what}?"), abort=True, err=True)
    done = workflows.publish(engine, flow.id, arguments, waiting.call if waiting else "")
    _print(as_json, {"published": done}, lambda: terminal.say(done))


@idem.command()
@click.argument("id")
@click.option("--timeout", type=duration, help="Give up after this long.")
@_json
def watch(id: str, timeout: float | None, as_json: bool) -> None:
    """Follow a job or flow until it ends. Exits with 1 unless it succeeds."""
    engine, last = _engine(), None
    id = by_id(engine, id).id
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with terminal.progress(hidden=as_json) as draw:
        while True:
            record = get_job(id, engine.app).snapshot
            now = {"state": record.state, **(record.status if isinstance(record, Flow) else {"id": record.id})}
            if reported := lists.progress(record):
                now.update(done=reported.done, total=reported.total)
            if now != last:
                _print(as_json, last := now, lambda: draw(record))  # noqa: B023
            if record.phase in ENDED or time.monotonic() > deadline:
                break
            time.sleep(0.25)
    click.get_current_context().exit(int(record.phase is not Phase.SUCCEEDED))


def _confirm(doing: actions.Action, ids: tuple[str, ...], selection: Selection) -> None:
    effect, seen = (doing.foresee(ids), None) if ids else doing.foresee_filter(selection, FORESIGHT)
    count = effect.changed if ids else selection.count()
    if count and not (ids and doing.name == "retry" and effect.is_routine and not doing.rewind):
        scope = "" if seen is None else f"What follows is only for the latest {seen:,} of them."
        question = [actions.WARNINGS[doing.name], scope, *terminal.effect(effect)]
        question.append(f"{doing.name.title()} {words.jobs(count)}?")
        click.confirm(terminal.plain("\n".join(filter(None, question))), abort=True, err=True)


def _action(action: str, summary: str) -> click.Command:
    @idem.command(action, help=f"{summary}, by ids or by filter.\n\n{actions.WARNINGS[action]}")
    @click.argument("ids", nargs=-1)
    @_filters
    @click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
    @_json
    def act(ids: tuple[str, ...], yes: bool, as_json: bool, result: str = "null", **filters: Any) -> None:
        if (rewind := filters.pop("rewind", None)) is not None and not ids:
            raise click.UsageError("Name each workflow to rewind by its id.")
        if "" in filters.values():  # As from a shell variable that is not set.
            raise click.UsageError("A filter cannot be empty.")
        if bool(ids) == any(value is not None for value in filters.values()):
            raise click.UsageError("Give either ids or a filter. For every job, use --task '*'.")
        engine = _engine()
        doing, selection = (
            actions.Action(engine, action, actions.parse_result(result), rewind),
            _select(engine, **filters),
        )
        if not yes:
            _confirm(doing, ids, selection)
        report, skipped, notes = Report(), dict[str, str](), list[str]()
        if ids:
            effect, _ = doing.on_ids(ids)
            report.add(effect)
            skipped, notes = effect.skipped, effect.notes
        else:
            list(doing.on_filter(selection, report))
        said = [*skipped.values(), " ".join(doing.sentences(report)), *notes]
        said += ["No job matches the filter."] * (not (ids or report.changed or report.left))
        data = {"changed": report.changed, "skipped": skipped, "will_run": report.starts, "left": report.left}
        _print(as_json, data, lambda: terminal.say(*said))
        click.get_current_context().exit(int(bool(skipped)))

    return act


_REWIND = "For a workflow that has handled an error: whether to run that step again."
click.option("--rewind/--no-rewind", default=None, help=_REWIND)(_action("retry", "Run jobs again"))
_action("revoke", "Cancel jobs")
_action("forget", "Delete jobs")
click.option("--result", default="null", help="Their result, as JSON.")(_action("resolve", "Declare jobs done"))


def _set_paused(task: str, paused: bool, as_json: bool) -> None:
    names, verb = actions.set_paused(_engine(), task, paused), "paused" if paused else "resumed"
    _print(as_json, {verb: names}, lambda: terminal.say(*(f"{verb.title()} {name}." for name in names)))


@idem.command()
@click.argument("task")
@_json
def pause(task: str, as_json: bool) -> None:
    """Let no worker start a task, given by name or glob."""
    _set_paused(task, True, as_json)


@idem.command()
@click.argument("task")
@_json
def resume(task: str, as_json: bool) -> None:
    """Let a paused task run again."""
    _set_paused(task, False, as_json)


@idem.command()
@_json
def prune(as_json: bool) -> None:
    """Delete the records that have expired, as workers do by themselves."""
    engine, total = _engine(), 0
    while expired := sweep(engine, ENDED.__contains__)[0]:
        total += expired
    _print(
        as_json, {"expired": total}, lambda: terminal.say(f"Pruned {words.jobs(total)}, except any that a flow needs.")
    )


@idem.command("migrate")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first if the keys of some tasks change.")
@_json
def migrate_store(yes: bool, as_json: bool) -> None:
    """Convert the jobs that version 0.1.0 has stored. Stop that version first."""
    changed = changed_keys(_engine())
    for name, reason in changed.items():
        click.echo(f"{name}: {reason}.", err=True)
    if changed and not yes:
        click.confirm("The keys of these tasks change. Convert the store?", abort=True, err=True)
    with terminal.stages(hidden=as_json) as draw:
        report = migrate(_engine(), draw)
    done = f"Converted the store. Records: {report.records:,}. Entries of the outbox: {report.outbox_entries:,}."
    _print(as_json, report._asdict(), lambda: terminal.say(done if any(report) else "There is nothing to convert."))
