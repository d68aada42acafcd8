"""What an operator can do, with the same checks and words in the dashboard and on the command line."""

import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from ..api.job import get_job
from ..api.queries import ACTIONS, Cursor, Selection
from ..errors import BadArguments, FlowError, InProgress, JobNotFound, Superseded
from ..machine import actions
from ..machine.transaction import Transaction
from ..model import codec
from ..model.runs import Run
from ..runtime.calls import is_idempotent
from ..runtime.engine import Engine
from .overview import Overview

DONE = {"retry": "Retried", "revoke": "Revoked", "forget": "Forgot", "resolve": "Resolved"}
WARNINGS = {
    "retry": "Failed and revoked jobs run again, and those that wait for a time run now.",
    "revoke": "They will not run, even if they are sent again. A body that has begun runs to its end.",
    "forget": "Their records are deleted for good. If one is sent again it runs again, even if it had succeeded.",
    "resolve": "They count as succeeded, and flows that wait for them go on. A resolved flow skips its other steps.",
}


def parse_result(text: str, what: str = "The result") -> object:
    try:
        return json.loads(text.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise BadArguments(f'{what} must be JSON, such as null, 42 or "text": {error}') from None


def by_ids(
    engine: Engine, action: str, ids: Sequence[str], result: object = None, **options: bool
) -> Iterator[tuple[str, str]]:
    """Act on jobs that were picked one by one. Yields each id, with the reason if it was left as it is."""
    for id in dict.fromkeys(ids):
        try:
            job = get_job(id, engine.app)
            changed = job.resolve(result) if action == "resolve" else getattr(job, action)(**options)
            yield id, "" if changed else f"There is nothing to {action} in job {id}, which is {job.state}"
        except (FlowError, InProgress, JobNotFound, Superseded) as error:
            yield id, str(error)


def by_filter(selection: Selection, action: str, result: object = None) -> Iterator[tuple[int, Cursor | None]]:
    """As `Selection.steps`."""
    text = codec.dumps(result, selection.engine.app.conf.result_serializer, "The result")

    def resolve(tx: Transaction, job: Run) -> bool:
        # A flow has its failed step's error, and resolving it too would skip the steps after that one.
        return (not job.has_members or job.task == selection.task) and actions.resolve(tx, job, text)

    return selection.steps(resolve if action == "resolve" else ACTIONS[action])


def set_paused(engine: Engine, pattern: str, paused: bool) -> list[str]:
    """Pause or resume the tasks that match a name or glob, and return their names."""
    known = Overview(engine).pausable
    known.update(name for name, task in engine.app.tasks.items() if is_idempotent(task))
    names = [pattern] if pattern in known else sorted(name for name in known if fnmatchcase(name, pattern))
    if not names:
        raise BadArguments(f"No task matches {pattern!r}. Give its full name, or a glob such as 'shop.*'.")
    for name in names:
        engine.transact(partial(actions.set_paused, task=name, paused=paused))
    return names
