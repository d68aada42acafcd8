"""Celery's `self.retry()`. Each call of it would be a message, so each leads to a run of the body."""

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from celery.exceptions import Retry
from msgspec.structs import replace

from ..conf import ROUTING
from ..machine import submit, values
from ..machine.attempts import Outcome
from ..machine.schedule import expiry_time
from ..machine.transaction import Transaction
from ..model import codec
from ..model.headers import ALIAS
from ..model.keys import PER_CALL, new_id
from ..model.rows import SECOND, Lane, Phase
from ..model.runs import Task
from ..model.specs import JobSpec
from .calls import always_new, set_timing
from .engine import Engine


class AskedRetry:
    """One call of `self.retry()`. `options` has its `countdown` or `eta`."""

    def __init__(
        self,
        engine: Engine,
        job: Task,
        call: tuple[Sequence[Any], Mapping[str, Any]],
        new_arguments: bool,
        exc: BaseException | None,
        options: Mapping[str, Any],
    ) -> None:
        self._engine, self._job, self._call, self._options = engine, job, call, options
        timing = self._timing = JobSpec()
        set_timing(timing, options, engine.app)
        self._delay = max(0, (timing.at - engine.clock.now()) / SECOND) if timing.at else timing.delay
        self.exception = Retry(exc=exc, when=options.get("eta", self._delay))
        self.polls = exc is None and sys.exc_info()[1] is None  # Nothing went wrong, so it wants a fresh look.
        # A loop may go on to change the arguments that it passed.
        self._changed = self.spec if new_arguments or options.keys() & {*ROUTING, "headers"} else None

    @cached_property
    def spec(self) -> JobSpec:
        """The retry as a job of its own."""
        job, lane, id = self._job, Lane.parse(self._job.lane), new_id()
        stored = self._engine.transact(partial(values.read, text=job.args)).value
        options = {"queue": lane.queue, **lane.options, "serializer": codec.serializer_of(stored), **self._options}
        options.update(scope=job.scope or None, idempotency_key=id)
        spec = self._engine.configs[job.task].spec(*self._call, options, always_new)
        headers = {**codec.loads(job.headers or "{}"), **(options.get("headers") or {})}
        spec.headers = codec.dumps(headers, what="The headers")
        return replace(spec, id=id, parent=job.id, attempts=job.attempts + 1, numbered=True)

    def outcome(self) -> Outcome:
        error = codec.dump_error(self.exception.exc or self.exception)
        return Outcome(Phase.BACKOFF, error=error, delay=self._delay, spec=self._changed)

    def apply_to(self, tx: Transaction, job: Task) -> None:
        """Make the changes that an `Outcome` has no place for."""
        job.fresh_starts += self.polls
        job.headers = self._changed.headers if self._changed else job.headers
        job.expires = expiry_time(tx, self._timing) or job.expires

    def repeats(self, others: "Sequence[AskedRetry]") -> bool:
        """For a task with a key, equal calls are one."""
        keyed = self._engine.configs[self._job.task].task.key is not PER_CALL
        return keyed and any(other.spec.args == self.spec.args for other in others)

    def send_apart(self, tx: Transaction) -> None:
        headers = {name: value for name, value in codec.loads(self.spec.headers).items() if name != ALIAS}
        submit.request(tx, replace(self.spec, headers=codec.dumps(headers)))

    def send_late(self) -> None:
        """From a hook such as `on_failure`, when the job's end has been recorded: its key runs once more."""
        job = self._job
        spec = replace(self.spec, key=job.key, unscoped="", fingerprint=job.fingerprint, outdates=job.id)
        self._engine.patiently(lambda: self._engine.transact(partial(submit.request, spec=spec)))


def record_retries(tx: Transaction, job: Task, retries: Sequence[AskedRetry]) -> None:
    """The last retry is the job's own, and those before it become jobs beside it."""
    for position, retry in enumerate(retries[:-1]):
        if not retry.repeats(retries[position + 1 :]):
            retry.send_apart(tx)
    retries[-1].apply_to(tx, job)
