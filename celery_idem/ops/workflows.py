"""What an operator sees of a workflow: its calls in order, and what it waits for. And publishing that event."""

from datetime import datetime

from msgspec import Struct

from ..api.events import Event
from ..api.lookup import get_job
from ..api.standins import remembered
from ..errors import BadArguments, IdemError
from ..machine.transaction import list_parts
from ..model import codec
from ..model.interests import Member, load_member
from ..model.records import load_run
from ..model.rows import FAILURE, MEMBER_STATES, PENDING, SUCCESS, Phase
from ..model.runs import Run
from ..model.workflows import CALL, Call, Workflow, is_settled, load_call
from ..runtime.engine import Engine
from ..runtime.journal import load_entry
from .actions import parse_result
from .masks import Masks, Shown
from .words import moment, relative

ROWS = 100


class CallLine(Struct):
    number: int
    call: str
    state: str
    outcome: str
    id: str = ""  # Of its job, if that can be opened.


class Waiting(Struct):
    what: str
    until: datetime | None
    event: str = ""  # Its name, if it waits for one.
    call: str = ""  # Tells this wait from the workflow's others.


class Story(Struct):
    calls: list[CallLine]
    earlier: int  # How many calls are left out before these.
    waiting: Waiting | None
    needs_rewind: bool


def story(engine: Engine, flow: Run, before: int | None = None) -> Story | None:
    """The latest calls, or those before this number."""
    if not isinstance(flow, Workflow):
        return None
    end = flow.size if before is None else min(before, flow.size)
    first = max(0, end - ROWS)
    parts = list_parts(engine.store, flow.id, [*MEMBER_STATES, CALL], first - 1, end - first) if end else []
    entries = [(part.position + 1, load_entry(part)) for part in parts]
    rows = engine.store.read([entry.run for _, entry in entries if isinstance(entry, Member)])
    calls, masks = [], Shown(engine, flow, brief=False).masks
    for number, entry in entries:
        if isinstance(entry, Member):
            calls.append(_step(engine, number, entry, load_run(rows[entry.run]) if entry.run in rows else None))
        else:
            calls.append(_call(engine, number, entry, masks))
    return Story(calls, first, waiting(engine, flow), bool(flow.why_not_again()))


def _step(engine: Engine, number: int, step: Member, own: Run | None) -> CallLine:
    run = remembered(step, own)
    shown = Shown(engine, run)
    outcome = shown.result if run.succeeded else shown.error + " (handled)" * step.withdrawn
    return CallLine(number, f"{run.task}({shown.call})", run.state, outcome, run.id if run.version else "")


def _call(engine: Engine, number: int, call: Call, masks: Masks) -> CallLine:
    line = CallLine(number, _named(call, masks), SUCCESS if call.done else PENDING, "")
    if call.error:
        line.state, line.outcome = FAILURE, masks.error(call.error)
    elif call.kind == "next_run":
        line.id = call.value
    elif call.value:
        try:
            value = engine.decode(call.value)
        except IdemError as error:
            line.outcome = f"(cannot be read: {masks.text(str(error))})"
        else:
            line.outcome = masks.value(value[1]) if call.kind == "event" else masks.call([value], {}, [call.name])
            line.outcome = line.outcome.removeprefix(f"{call.name}=")
    elif call.until:
        line.outcome = f"{'timed out' if call.done and call.kind != 'sleep' else 'until'} {_time(engine, call.until)}"
    return line


def _named(call: Call, masks: Masks) -> str:
    if call.kind == "event":
        return f"{call.name}.wait({masks.call([], {call.key[0]: codec.loads(call.key[1])})})"
    names = {"remember": f"remember({call.name})", "timeout": "get()", "next_run": f"{call.name}.delay()"}
    return names.get(call.kind, "sleep()")


def _time(engine: Engine, time: int) -> str:
    return f"{moment(time):%Y-%m-%d %H:%M:%S} UTC ({relative(time, engine.clock.now())})"


def waiting(engine: Engine, flow: Workflow) -> Waiting | None:
    wait = flow.wait if flow.phase is Phase.PARKED and not flow.revoked else None
    if not wait or not (part := engine.store.parts(flow.id, [slot := wait.member or wait.call]).get(slot)):
        return None
    until = moment(wait.until) if wait.until else None
    if wait.member:
        step = load_member(part.data)
        what = f"job {step.awaited} of {remembered(step, engine.read(step.run)).task}"
        unknown = step.state != PENDING and not is_settled(step)
        return Waiting(f"a person to resolve or retry {what}, whose outcome is unknown" if unknown else what, until)
    call = load_call(part.data)
    if call.kind == "sleep":
        return Waiting("the end of a sleep", until)
    value = Masks().call([], {call.key[0]: codec.loads(call.key[1])})
    return Waiting(f"the event {call.name} with {value}", until, call.name, slot)


def why(engine: Engine, flow: Workflow) -> str:
    if flow.why_not_again():
        return "It has acted on an error or on being revoked. Check what it did: only a rewind runs that step again."
    if not (found := waiting(engine, flow)):
        return ""
    until = f", until {_time(engine, flow.wait.until)}" if flow.wait and flow.wait.until else ""
    return f"It {'was revoked, and its handler ' * (flow.interrupted is not None)}waits for {found.what}{until}."


def publish(engine: Engine, id: str, arguments: str, call: str = "") -> str:
    """Publish the event that a workflow waits for, with these further arguments as JSON. Returns what was done."""
    flow = get_job(id, engine.app).snapshot
    found = waiting(engine, flow) if isinstance(flow, Workflow) else None
    if not found or not found.event or call not in ("", found.call):
        raise BadArguments(f"Job {id} does not wait for {'that' if call else 'an'} event, so nothing was published")
    if not isinstance(named := parse_result(arguments.strip() or "{}", "The arguments"), dict):
        raise BadArguments('The arguments must be a JSON object, such as {"approved": true}')
    awaited = load_call(engine.store.parts(flow.id, [found.call])[found.call].data)
    key, value = awaited.key
    if key in named:
        raise BadArguments(f"Leave {key} out of the arguments: it is the value that the workflow waits for")
    Event(found.event, engine.app, key=key).scoped(awaited.scope or None).publish(**{key: codec.loads(value)}, **named)
    done = load_call(engine.store.parts(flow.id, [found.call])[found.call].data).done
    return f"Published {found.what}." + " The workflow still waits: equal publications count as one." * (not done)
