"""One pass of a workflow, as a job's attempt: runs its function from the top, and judges how that has ended."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery.exceptions import Ignore

from ..machine import lifecycle
from ..machine.attempts import Outcome
from ..machine.progress import finish
from ..machine.transaction import Transaction
from ..model import codec
from ..model.retry import jitter
from ..model.rows import Phase
from ..model.runs import Record
from ..model.workflows import Workflow
from . import guards
from .answers import PASSING, SWALLOWED, Answers
from .engine import Engine
from .execution import Execution
from .guards import Suspended
from .holder import Holder, Host


class Revoked(Ignore):  # type: ignore[misc]
    """Ends the last pass of a revoked workflow, in a way that Celery does not report as an error."""


class Pass(Execution):
    def __init__(
        self,
        engine: Engine,
        job: Workflow,
        worker: str,
        cached: Sequence[Record],
        then: Callable[[Transaction], None] | None,
        host: Host | None,
    ) -> None:
        super().__init__(engine, job, worker, cached, then)
        self._answers = Answers(self, Holder(self, then, host))

    def traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return super().traced(args, kwargs)
        except Ignore:
            if not self._answers.suspended:
                raise
        # Celery formats each frame of a traceback twice. A new Ignore has none of the function's frames.
        raise Ignore

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Outcome]:
        answers, tracing = self._answers, sys.gettrace()
        answers.read_journal()
        guards.guard_plain_sends(self.engine.app)
        try:
            with self.engine.transactions.on_write(guards.refuse_write), guards.setting(answers):
                returned = super()._call(args, kwargs)
        except (Exception, Suspended) as error:
            answers.errors.escaped = error
            if not (answers.suspended or answers.fault or answers.is_revocation(error)):
                raise
        finally:
            if answers.swallowed >= SWALLOWED:
                sys.settrace(tracing)
        if answers.suspended:
            raise Ignore
        if answers.fault:
            raise answers.fault
        answers.act_on_errors()
        if answers.job.interrupted is not None:
            raise Revoked
        return returned

    def _judge(self, error: BaseException) -> Outcome:
        if self._answers.suspended:
            return Outcome(Phase.PARKED)
        if isinstance(error, Revoked):
            return Outcome(Phase.CANCELLED, error=lifecycle.revocation(self.job))
        if error is self._answers.fault and isinstance(error, PASSING):
            return Outcome(Phase.BACKOFF, delay=jitter(0.5, 1), counts=False)
        return Outcome(Phase.FAILED, error=codec.dump_error(error))

    def record(self, outcome: Outcome) -> None:
        if not self._answers.suspended:
            super().record(outcome)

    def _finish(self, tx: Transaction, outcome: Outcome) -> bool:
        answers = self._answers
        return finish(tx, answers.job, answers.progress, outcome, answers.ending())
