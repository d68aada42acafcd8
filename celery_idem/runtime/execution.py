"""One attempt at one job: calls the body, judges what came of it, and records that."""

import asyncio
import builtins
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import iscoroutine
from time import monotonic
from traceback import clear_frames, walk_tb
from typing import Any

from celery import signals
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry, SoftTimeLimitExceeded, TimeLimitExceeded
from celery.utils.nodenames import gethostname
from msgspec.structs import replace

from ..compat import internals
from ..errors import InProgress, OutcomeUnknown, Snooze, StoreRefused, StoreUnavailable
from ..machine import attempts, values
from ..machine.attempts import Outcome
from ..machine.transaction import Transaction
from ..model import codec
from ..model.keys import PER_CALL
from ..model.masking import Secrets
from ..model.retry import jitter
from ..model.rows import SECOND, Phase
from ..model.runs import Record, Task
from ..model.specs import Failure, JobSpec
from . import eventloop
from .background import log
from .calls import TaskConfig
from .checkpoints import Checkpoints
from .current import Calls, in_process, running, slots
from .engine import Done, Engine, joined
from .requests import Canvas, request_of, traced_id
from .retries import AskedRetry, record_retries


class Replacing(Ignore):  # type: ignore[misc]
    """Ends a body that called `self.replace()`. Without a spec, plain tasks have been sent."""

    spec: JobSpec | None = None
    result = ""  # In eager mode the plain tasks have already run.

    def outcome(self) -> Outcome:
        return Outcome(Phase.SUCCEEDED if self.result else Phase.PARKED, self.result, spec=self.spec)


class LeaseLost(Ignore):  # type: ignore[misc]
    """Another run has the job now, so this one's outcome counts for nothing."""


def judge(config: TaskConfig, job: Task, error: BaseException) -> Outcome:
    """What an exception from the body means for the job."""
    if isinstance(error, Replacing):
        return error.outcome()
    if isinstance(error, Snooze | InProgress) or (isinstance(error, Reject) and error.requeue):
        delay = error.seconds if isinstance(error, Snooze) else jitter(0.5, 1)
        return Outcome(Phase.BACKOFF, delay=delay, counts=False)
    failure = codec.dump_error(error)
    if isinstance(error, Ignore | Reject):
        return Outcome(Phase.CANCELLED if isinstance(error, Ignore) else Phase.FAILED, error=failure)
    if config.fail_on_crash and isinstance(error, SoftTimeLimitExceeded | TimeLimitExceeded):
        message = f"{job} ran into its time limit, and may have had its effect. Resolve or retry it."
        return Outcome(Phase.FAILED, error=Failure.of(OutcomeUnknown, message))
    outcome = Outcome(Phase.FAILED, error=failure)
    if policy := config.policy(error):
        outcome.no_effect, outcome.policy = policy.no_effect, policy.name
        # Attempts that no policy has judged, such as crashes, count for each of them.
        others = sum(used for name, used in job.retries.items() if name != policy.name)
        try:
            if (wait := policy.delay(error, job.attempts + 1 - others)) is not None:
                outcome.phase, outcome.delay = Phase.BACKOFF, wait
        except Exception as broken:
            outcome.error = codec.dump_error(broken)
    return outcome


def _free_frames(error: BaseException) -> None:
    """A body's variables, and Celery's report of 300 kB, are in a cycle with its error that an idle child keeps."""
    errors, seen = [error], {id(error)}
    for each in errors:
        clear_frames(each.__traceback__)
        for frame, _ in walk_tb(each.__traceback__):
            frame.f_locals  # noqa: B018  (Up to Python 3.12 this is a copy, which only reading it again empties.)
        members = each.exceptions if isinstance(each, getattr(builtins, "BaseExceptionGroup", ())) else ()  # type: ignore[attr-defined]
        for linked in (each.__cause__, each.__context__, vars(each).get("exc"), *members):
            if isinstance(linked, BaseException) and id(linked) not in seen:
                seen.add(id(linked))
                errors.append(linked)


def _without_values(outcome: Outcome, refusal: StoreRefused) -> Outcome:
    if outcome.phase is Phase.SUCCEEDED:
        return replace(outcome, result=codec.unavailable(refusal))
    if outcome.error and not outcome.spec:
        return replace(outcome, error=Failure(outcome.error.type, outcome.error.module, str(refusal)))
    return Outcome(Phase.FAILED, error=Failure.of(StoreRefused, str(refusal)))


class Execution:
    """`then` may add to the commit that records the outcome; `cached` are records that spare it a read."""

    def __init__(
        self,
        engine: Engine,
        job: Task,
        worker: str = "",
        cached: Sequence[Record] = (),
        then: Callable[[Transaction], None] | None = None,
    ) -> None:
        self.engine, self.job, self.config = engine, job, engine.configs[job.task]
        self.worker = worker or gethostname()
        self._cached, self._then = cached, then
        self.begun = False
        self.done: Done[bool] | None = None
        self.outcome: Outcome | None = None
        self.took = 0.0
        self.opened_batch = False
        self.calls = Calls.of(job)
        self.checkpoints: Checkpoints | None = None
        self.retries: list[AskedRetry] = []  # The last is the job's own.
        self.exhausted = False  # Whatever error ends the body is not retried.
        self._context: Any = None  # The tracer's `task.request`, once the body has begun.
        self._canvas: Canvas | None = None
        self._requeued = False
        self.secrets = Secrets()

    @property
    def retry(self) -> Retry | None:
        """As in Celery, a `self.retry()` stands however the body then ends."""
        return self.retries[-1].exception if self.retries else None

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        parameters = self.config.parameters
        stored = self.engine.call_of(self.job)
        self.secrets.add_call(self.job.names, *stored, self.job.headers, self.job.takes_secret)
        call = parameters.rebound(self.job.names, *stored)
        return parameters.typed(*call) if self.job.given else call

    @property
    def id(self) -> str:
        return traced_id(self.engine, self.job)

    def request(self, **extra: Any) -> dict[str, Any]:
        request = request_of(self.engine, self.job, self.worker)
        request.update(extra)
        return request

    def reports(self, job: Task) -> bool:
        """Whether it is up to this attempt to report the job's end: to the tracer, or to its only caller."""
        own = job.id == self.job.id and self.outcome and self.outcome.phase is job.phase
        traced = self._context and not (self.checkpoints and self.checkpoints.cancelled)
        return bool(own and (traced or not (self.job.sent or self.job.announced)))

    def trace(self, tracer: Callable[..., Any], **extra: Any) -> None:
        """Run the job through Celery's tracer, which sends its signals and calls `traced`."""
        try:
            args, kwargs = self.engine.patiently(self.arguments)
            request = self.request(**extra)
            if self.job.interests and Canvas.concerns(self.job):
                self._canvas = self.engine.patiently(partial(Canvas, self.engine, self.job, request["id"]))
                if self._canvas.relay:
                    self._cached = (*self._cached, self._canvas.relay)
        except Exception as error:
            self.record(Outcome(Phase.FAILED, error=codec.dump_error(error)))
            return
        scope = self.engine.scopes.entered(self.job.scope)
        try:
            scope.__enter__()
        except Exception as error:  # Its tenant has been deleted, or cannot be read just now.
            self.engine.transactions.tidy()
            self.record(self._judge(error))
            return
        outside = running.set(self)
        try:
            if at_once := slots.get():
                in_process[self] = at_once
            if signals.task_received.receivers and not extra.get("is_eager"):
                canvas = dict(self._canvas.given if self._canvas else ())
                internals.send_received(self.config.task, args, kwargs, request, canvas)
            traced = tracer(request["id"], args, kwargs, request)
        finally:
            in_process.pop(self, None)
            running.reset(outside)
            scope.__exit__(None, None, None)
        if not self.done:  # `before_start` or the result backend raised before the body, or recording after it.
            cause = traced.info.retval if traced.info else traced.retval.exception
            known = None if self.config.task.atomic else self.outcome  # An atomic body's has been rolled back.
            self.record(known or self._judge(cause))
        if traced.info:
            _free_frames(traced.info.retval)
            del traced

    def traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The body as the tracer sees it: it returns or raises what Celery should report."""
        if not self.engine.patiently(self._still_holds):
            raise LeaseLost
        self._context = self.config.task.request
        # Only now, or `worker_deduplicate_successful_tasks` could have the tracer skip the job.
        self._context.delivery_info["redelivered"] = bool(self.job.crashes or self.job.requeued)
        if self._canvas:
            self._canvas.show(self._context)
        try:
            value = self.execute(args, kwargs)
        except Exception as error:
            if self.done and not self.done.value:
                raise LeaseLost from error
            if self.checkpoints and self.checkpoints.cancelled:  # Celery would report a failure.
                raise Ignore from error
            if error is self.retry:
                raise
            if self.outcome and self.outcome.phase is Phase.BACKOFF:
                raise Retry(exc=error, when=self.outcome.delay) from error
            if isinstance(error, Retry):  # Celery would report that the job will run again.
                raise MaxRetriesExceededError(str(error)) from error
            raise
        finally:
            if self._canvas:
                self._canvas.hide()
        assert self.done and self.outcome
        if not self.done.value:
            raise LeaseLost
        return None if self.outcome.result[0] == codec.UNAVAILABLE else value

    def _still_holds(self) -> bool:
        """A process that has stalled since its claim asks the store before it begins the body."""

        def extend(tx: Transaction) -> bool:
            if job := attempts.holding(tx, self.job):
                job.due = self.engine.leases.until()
            return job is not None

        if self.job.due > self.engine.clock.now():
            return True
        done = self.engine.transact(extend)
        self.done = None if done.value else done
        return done.value

    def execute(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call the body and record its outcome."""
        self.begun = True
        try:
            if self.config.task.atomic:
                return self._atomically(args, kwargs)
            value, outcome = self._call(args, kwargs)
        except Exception as error:
            outcome = self._judge(error)
            outcome.error = outcome.error and self.secrets.failure(outcome.error, error)
            self.engine.transactions.tidy()
            if not joined.get():  # Otherwise the job's record rolls back with the caller's savepoint.
                self.record(outcome)
            raise
        self.record(outcome)
        return value

    def _judge(self, error: BaseException) -> Outcome:
        """Only the job's own `self.retry()` is counted by `max_retries`, so any other Retry is an ordinary error."""
        if self.checkpoints and (stopped := self.checkpoints.outcome()):
            return stopped
        if self.retries:
            return self.retries[-1].outcome()
        self._requeued = isinstance(error, Reject) and bool(error.requeue)
        outcome = judge(self.config, self.job, error)
        if self.exhausted and outcome.phase is Phase.BACKOFF and outcome.error:
            outcome.phase = Phase.FAILED
        return outcome

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Outcome]:
        began, inside = monotonic(), joined.set(None)
        try:
            value = self.config.task.idem_body(*args, **kwargs)
            if iscoroutine(value):
                value = eventloop.run(self.engine, self.job.scope, value)
        except asyncio.CancelledError as error:
            raise RuntimeError(f"{self.job} was cancelled by its own event loop") from error
        finally:
            joined.reset(inside)
            self.took = monotonic() - began
            if self.checkpoints:
                self.checkpoints.end()
        if self.retry:
            raise self.retry
        result = self._dump_result(value)
        self.engine.before_record(self.config.name)
        return value, Outcome(Phase.SUCCEEDED, result)

    def _dump_result(self, value: Any) -> str:
        request = self._context
        # A flow, or a later call with the same key, needs the result whatever `ignore_result` says.
        if request and request.ignore_result and self.config.task.key is PER_CALL:
            value = value if self.job.interests or self.job.fingerprint or request.is_eager else None
        return codec.dump_result(value, self.config.result_serializer, self.config.name)

    def _atomically(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        replaced = None
        with self.engine.transactions.atomic() as store:
            try:
                value, outcome = self._call(args, kwargs)
            except Replacing as error:
                value, outcome, replaced = None, error.outcome(), error
            outside = joined.set(store)
            try:
                if not self._commit(outcome, None).value:
                    raise LeaseLost(f"{self.job} lost its lease, so its transaction was rolled back")
            finally:
                joined.reset(outside)
        if replaced:
            raise replaced
        return value

    def record(self, outcome: Outcome) -> None:
        self.engine.patiently(partial(self._commit_what_fits, outcome))

    def _commit_what_fits(self, outcome: Outcome) -> Done[bool]:
        """The body has run, so its end is recorded even if the store refuses its result or the text of its error."""
        try:
            return self._commit(outcome, self._then)
        except StoreRefused as refusal:
            log.error("Recording less of the outcome of %s: %s", self.job, refusal)
            try:
                return self._commit(_without_values(outcome, refusal), self._then)
            except StoreRefused as error:  # Letting go of the lease would run the body again.
                raise StoreUnavailable(str(error)) from error

    def _commit(self, outcome: Outcome, then: Callable[[Transaction], None] | None) -> Done[bool]:
        outcome.took, outcome.worker = round(self.took * SECOND), self.worker
        if self.secrets.values and outcome.result:
            outcome.result = self.secrets.result(outcome.result)
        outcome.error = outcome.error and self.secrets.failure(outcome.error)
        self.outcome = outcome
        if self.opened_batch:
            self.engine.transactions.flush()  # Whoever awaits this job has to find its batches.
        self.done = self.engine.transact(partial(self._finish, outcome=outcome), (*self._cached, self.job), last=then)
        return self.done

    def _finish(self, tx: Transaction, outcome: Outcome) -> bool:
        if isinstance(job := attempts.holding(tx, self.job), Task):
            job.requeued = self._requeued
            if self.checkpoints:
                self.checkpoints.put_progress(tx, job)
            if self._canvas and self._canvas.relay:
                job.canvas = values.store(tx, job, "canvas", self._canvas.edits(self.config.task.serializer))
            if self.retries and outcome.phase is Phase.BACKOFF and not job.revoked:
                record_retries(tx, job, self.retries)
        return attempts.finish(tx, self.job, outcome)
