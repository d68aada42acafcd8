"""`Job`: a handle on a stored job or flow, which stands in for Celery's AsyncResult."""

import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cached_property
from time import monotonic
from typing import Any, Generic, TypeVar
from uuid import UUID

from celery import Celery
from celery.exceptions import TimeoutError
from celery.result import assert_will_not_block
from vine import promise

from ..errors import JobNotFound
from ..machine import actions
from ..machine.txn import TAGS, Moved, Txn, list_parts, unstash
from ..model import codec
from ..model.keys import stored_id
from ..model.record import (
    ENDED,
    ENDINGS,
    FAILURE,
    PENDING,
    RETRY,
    STARTED,
    STATES,
    BatchStatus,
    Kind,
    Member,
    Order,
    Phase,
    Record,
    check_state,
    load_member,
)
from ..runtime.eager import eagerly
from ..runtime.engine import Engine

R = TypeVar("R")
PAGE = 200


class Job(Generic[R]):
    """State and result are read from the store on each use."""

    duplicate = False  # The call that returned this was merged into a job that existed.
    parent: Any = None
    children = None
    supports_native_join = False

    def __init__(
        self,
        engine: Engine,
        id: str,
        seen: Record | None = None,
        sent: Order | None = None,
        in_outbox: Callable[[], bool] | None = None,
    ) -> None:
        self.id = id
        self._engine, self._id = engine, stored_id(id)
        self._seen, self._sent, self._in_outbox = seen, sent, in_outbox

    def __repr__(self) -> str:
        return f"<Job: {self.id}>"

    def __str__(self) -> str:
        return self.id

    def __eq__(self, other: object) -> bool:
        return other.id == self.id if isinstance(other, Job) else other == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_job, (self.id,)

    def _read(self) -> Record:
        if self._in_outbox and self._sent:
            if self._in_outbox():
                sent = self._sent
                return Record(sent.args, id=sent.id, lane=sent.lane, kind=sent.kind, size=len(sent.steps))
            self._in_outbox = None
        record = self._engine.read(self._id)
        if not record or record.phase not in STATES:
            raise JobNotFound(f"There is no job {self.id}: it was never sent, was rolled back, or is forgotten")
        self._seen = record
        return record

    @property
    def snapshot(self) -> Record:
        """The record as it was last read. Its fields are not part of the public interface."""
        return self._seen or self._read()

    def _subject(self, record: Record) -> Record:
        """The job itself, where this handle has the id of a Celery message that waits for it."""
        if record.kind is Kind.RELAY and record.run:
            part = self._engine.store.parts(record.run, ["0"]).get("0")
            return (part and self._engine.read(load_member(part.data).job)) or record
        return record

    @property
    def app(self) -> Celery:
        return self._engine.app

    @property
    def task_id(self) -> str:
        return self.id

    @property
    def name(self) -> str:
        return self._subject(self.snapshot).task

    @cached_property
    def _call(self) -> tuple[list[Any], dict[str, Any]]:
        record = self._subject(self.snapshot)
        if not record.args or record.task == record.kind.task:
            return [], {}
        args, kwargs = self._engine.decode(unstash(self._engine.store, record, "args"))
        return args, kwargs

    @property
    def args(self) -> list[Any]:
        return self._call[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._call[1]

    @property
    def state(self) -> str:
        record = self._read()
        if record.kind is Kind.RELAY and record.phase not in ENDED:
            subject = self._subject(record)
            return STARTED if subject.phase in ENDED else subject.state
        return record.state

    @property
    def status(self) -> BatchStatus | Any:
        """A flow's progress, in one read whatever its size. For a task it is the state, as on AsyncResult."""
        record = self._read()
        return record.status if record.kind is not Kind.RELAY and record.task == record.kind.task else self.state

    def ready(self) -> bool:
        return self._read().phase in ENDED

    def successful(self) -> bool:
        return self._read().phase is Phase.SUCCEEDED

    def failed(self) -> bool:
        return self._read().phase is Phase.FAILED

    @property
    def result(self) -> Any:
        """The value after a success, the exception after a failure or between retries, and otherwise None."""
        try:
            return self._outcome(self._read())
        except Moved:
            return self._outcome(self._read())

    info = result

    def _outcome(self, record: Record) -> Any:
        if record.phase is Phase.SUCCEEDED:
            return self._engine.decode(unstash(self._engine.store, record, "result"))
        return codec.load_error(record.error) if record.error and record.state not in (PENDING, STARTED) else None

    @property
    def traceback(self) -> str | None:
        record = self._read()
        return (record.error.traceback or None) if record.error and record.state in (FAILURE, RETRY) else None

    def get(
        self,
        timeout: float | timedelta | None = None,
        propagate: bool = True,
        interval: float = 0.2,
        disable_sync_subtasks: bool = True,
        **ignored: Any,
    ) -> R:
        """Wait until the job has ended, and return its result or raise its error."""
        began, limit = monotonic(), timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        while (record := self._read()).phase not in ENDED:
            if self._in_outbox and self._engine.transactions.is_open():
                raise RuntimeError(f"{record} starts after this transaction commits, so it cannot be awaited in it")
            if disable_sync_subtasks:
                assert_will_not_block()
            waited = monotonic() - began
            if limit is not None and waited >= limit:
                raise TimeoutError(f"{record} is still {record.state} after {limit} s")
            self._engine.sleep(min(0.001 + waited / 10, interval))
        outcome = self._outcome(record)
        if on_ready := vars(self).pop("_on_ready", None):
            on_ready(self)
        if propagate and record.phase is not Phase.SUCCEEDED:
            raise outcome
        return outcome  # type: ignore[no-any-return]

    wait = get

    def then(self, callback: Any, on_error: Any = None, weak: bool = False) -> Any:
        """For ResultSet, which subscribes to its members. Nothing is pushed to a Job, so `get()` makes the call."""
        return vars(self).setdefault("_on_ready", promise()).then(callback, on_error)

    def maybe_throw(self, propagate: bool = True, callback: Callable[[str, Any], Any] | None = None) -> Any:
        if not self.ready():
            return None
        value = self.get(propagate=propagate)
        if callback:
            callback(self.id, value)
        return value

    def members(self, state: str | None = None) -> Iterator["Job[Any]"]:
        """A flow's members in order, read a page at a time. Those of a chain appear as they are sent."""
        check_state(state)
        return self._members(self._read(), state)

    def _members(self, flow: Record, state: str | None) -> Iterator["Job[Any]"]:
        tags = TAGS if state is None else [state if state in ENDINGS else PENDING]
        store, after = self._engine.store, -1
        while flow.run and (parts := list_parts(store, flow, tags, after, PAGE)):
            after = parts[-1].position
            found = [load_member(part.data) for part in parts]
            rows = store.read([member.awaited for member in found])
            for member in found:
                row = rows.get(member.awaited)
                job = _Member(self._engine, member, Record.load(row) if row else None)
                if state is None or state in ENDINGS or job.snapshot.state == state:
                    yield job

    def retry(self) -> bool:
        """Run a failed or cancelled job again, or a waiting one now. A flow resumes where it failed."""
        return self._act(actions.retry)

    def revoke(self, terminate: bool = False, signal: str | None = None, **ignored: Any) -> bool:
        """Cancel the job. A body that has begun runs to its end, unless `terminate` kills its process."""
        changed = self._act(actions.revoke)
        if terminate:
            self._engine.app.control.revoke(self._subject(self._read()).id, terminate=True, signal=signal)
        return changed

    def resolve(self, result: Any = None) -> bool:
        """Declare the job done, with this result. Flows that wait for it go on."""
        text = codec.dumps(result, self._engine.app.conf.result_serializer, "The result")
        return self._act(lambda tx, job: actions.resolve(tx, job, text))

    def forget(self) -> bool:
        """Delete the job, so that its key can run again. Raises InProgress while it runs."""
        return self._act(actions.forget)

    def _act(self, action: Callable[[Txn, Record], bool]) -> bool:
        def decide(tx: Txn) -> bool:
            job = tx.get(self._id)
            if not job or job.phase not in STATES:
                raise JobNotFound(f"There is no job {self.id}, or the transaction that sends it is still open")
            return action(tx, job)

        with eagerly(self._engine):
            return self._engine.transact(decide).value


class _Member(Job[Any]):
    """A member as its flow remembers it, even if its own record has since been pruned or run again.

    One that opened batches has the state of the tail that awaits them, and that is what is retried or revoked.
    """

    def __init__(self, engine: Engine, member: Member, record: Record | None) -> None:
        self._member = member
        super().__init__(engine, member.job, self._as_remembered(record))
        self._id = member.awaited

    def _subject(self, record: Record) -> Record:
        return (self._engine.read(self._member.job) if self._member.tail else None) or record

    def _as_remembered(self, record: Record | None) -> Record:
        member = self._member
        if record and (member.state == PENDING or member.tail or record.run == member.run):
            return record
        kept = member.stand_in(record)
        kept.result, kept.error = member.result, member.error
        if record:
            kept.args, kept.names, kept.run = record.args, record.names, record.run
        return kept

    def _read(self) -> Record:
        return self._as_remembered(self._engine.read(self._id))


def get_job(id: str | UUID, app: Celery | None = None) -> Job[Any]:
    """The job with this id. Raises JobNotFound if there is none."""
    engine, id = Engine.of(app), str(id)
    # A UUIDField gives a job's own id back with dashes, which is how the id of a Celery message looks.
    if re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", id) and engine.read(bare := id.replace("-", "")):
        id = bare
    job: Job[Any] = Job(engine, id)
    job._read()
    return job
