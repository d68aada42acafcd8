"""For `raise_errors=True`: raises the first error of a job that no retry or workflow has dealt with."""

from celery.exceptions import Retry

from ..machine.interests import ancestors
from ..machine.transaction import Transaction
from ..model import codec
from ..model.rows import FAILURE, RETRY
from ..model.runs import Run
from ..model.specs import Failure
from ..model.workflows import Workflow
from ..runtime.engine import Engine


class JobTraceback(Exception):
    """Shows where in the job an error was raised."""


def raise_first(engine: Engine, raised: dict[str, BaseException | None]) -> None:
    """`raised` has the ids of all that has raised, in order: with its error for a plain task, None for a job."""
    for id, plain in raised.items():
        if plain:
            raise plain
        if found := engine.transact(lambda tx: _standing(tx, id)).value:  # noqa: B023
            run, error = found
            raise codec.load_error(error) from JobTraceback(f"{run} is {run.state}\n{error.traceback}")


def _standing(tx: Transaction, id: str) -> tuple[Run, Failure] | None:
    run = tx.peek(id, Run)
    if not (run and run.error and run.state in (FAILURE, RETRY)) or run.error.is_a(Retry):
        return None
    # A workflow gets the error of its step, and fails by itself unless it catches that.
    if run.ended and not run.unknown and any(isinstance(flow, Workflow) for flow in ancestors(tx, run)):
        return None
    return run, run.error
