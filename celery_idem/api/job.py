"""`Job`: a handle on one run of a job or flow, which stands in for Celery's AsyncResult."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from functools import cached_property, partial
from time import monotonic
from typing import Any, Generic, TypedDict, TypeVar

from celery import Celery
from celery.exceptions import ImproperlyConfigured, TimeoutError
from celery.result import assert_will_not_block

from ..errors import BadArguments, JobNotFound
from ..machine import single
from ..machine.actions import Action
from ..machine.lookup import find
from ..machine.transaction import MissingPart, list_parts
from ..model import codec
from ..model.interests import Member, load_member
from ..model.records import load_run
from ..model.rows import ENDED, ENDINGS, FAILURE, MEMBER_STATES, PENDING, RETRY, SECOND, STARTED, Phase, check_state
from ..model.runs import BatchStatus, Flow, Relay, Run, Task
from ..model.specs import JobSpec
from ..runtime.acting import act
from ..runtime.calls import set_timing
from ..runtime.engine import Engine
from ..runtime.eventloop import off_loop, refuse_to_block
from ..runtime.guards import replaying
from ..runtime.sending import Receipt
from .results import CeleryResult
from .standins import remembered, unsent

R = TypeVar("R")
PAGE = 200


class Progress(TypedDict):
    done: float
    total: float | None


class Job(CeleryResult, Generic[R]):
    """State and result are read from the store on each use."""

    duplicate = False  # The call that returned this was merged into a job that existed.
    ignored = False  # It was sent with `ignore_result`, so `get()` does not wait.

    def __init__(
        self,
        engine: Engine,
        id: str,
        seen: Run | None = None,
        sent: JobSpec | None = None,
        in_outbox: Callable[[], bool] | None = None,
    ) -> None:
        self.id = id
        self._engine, self._id = engine, id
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
        return _unpickled, (self.id,)

    @staticmethod
    def of(engine: Engine, spec: JobSpec, receipt: Receipt) -> "Job[Any]":
        """The handle for a call that has been sent."""
        job: Job[Any] = Job(engine, receipt.id, sent=spec, in_outbox=receipt.in_outbox)
        job.duplicate = receipt.merged
        return job

    def _read(self) -> Run:
        if self._in_outbox and self._sent:
            if self._in_outbox():
                return unsent(self._sent)
            self._in_outbox = None
        if not (record := self._engine.transact(partial(find, id=self._id)).value):
            raise JobNotFound(f"There is no job {self.id}: it was never sent, was rolled back, or is forgotten")
        self._seen, self._id = record, record.id
        return record

    @property
    def snapshot(self) -> Run:
        """The record as it was last read. Its fields are not part of the public interface."""
        return self._seen or self._read()

    def _subject(self, record: Run) -> Run:
        """The job itself, where this handle has the id of a Celery message that waits for it."""
        if isinstance(record, Relay) and (part := self._engine.store.parts(record.id, [single.SLOT]).get(single.SLOT)):
            return self._engine.read(load_member(part.data).run) or record
        return record

    @property
    def app(self) -> Celery:
        return self._engine.app

    @property
    def name(self) -> str:
        return self._subject(self.snapshot).task

    @property
    def scope(self) -> str | None:
        """The tenant that it was sent for."""
        return self.snapshot.scope or None

    @cached_property
    def _call(self) -> tuple[list[Any], dict[str, Any]]:
        record = self._subject(self.snapshot)
        with self._unless_deleted():
            return self._engine.call_of(record) if isinstance(record, Task) and record.args else ([], {})

    @contextmanager
    def _unless_deleted(self) -> Iterator[None]:
        """A large value is read after its job's record, and may have been deleted along with it since."""
        try:
            yield
        except MissingPart:
            self._read()
            raise

    @property
    def args(self) -> list[Any]:
        return self._call[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._call[1]

    @property
    def sent_at(self) -> datetime | None:
        """When the store accepted it. None while it waits for its transaction."""
        return _moment(self._read().sent_at)

    @property
    def started_at(self) -> datetime | None:
        """When its first attempt began."""
        return _moment(self._subject(self._read()).started)

    @property
    def ended_at(self) -> datetime | None:
        record = self._read()
        return _moment(record.due) if record.ended else None

    date_done = ended_at

    @cached_property
    def parent(self) -> "Job[Any] | None":
        """The job or flow that sent it."""
        return self._related(self.snapshot.parent)

    @property
    def undo(self) -> "Job[Any] | None":
        """The job that undoes it, once its chain has sent one."""
        record = self._subject(self._read())
        return self._related(record.undo) if isinstance(record, Task) else None

    def _related(self, id: str) -> "Job[Any] | None":
        return Job(self._engine, id) if id else None

    @property
    def state(self) -> str:
        record = self._read()
        if isinstance(record, Relay) and record.phase not in ENDED:
            subject = self._subject(record)
            return STARTED if subject.phase in ENDED else subject.state
        return record.state

    @property
    def status(self) -> BatchStatus | Any:
        """A flow's progress, in one read whatever its size. For a task it is the state, as on AsyncResult."""
        record = self._read()
        return record.status if isinstance(record, Flow) else self.state

    def ready(self) -> bool:
        return self._read().phase in ENDED

    def successful(self) -> bool:
        return self._read().phase is Phase.SUCCEEDED

    def failed(self) -> bool:
        return self._read().phase is Phase.FAILED

    @property
    def result(self) -> Any:
        """The value after a success, the exception after a failure or between retries, and otherwise None."""
        return self._outcome(self._read())

    @property
    def info(self) -> Any:
        """While it runs, the `meta` of its latest `update_state()`. Otherwise as `result`."""
        record = self._read()
        if isinstance(job := self._subject(record), Task) and job.info and job.phase is Phase.RUNNING:
            return self._engine.decode(job.info)
        return self._outcome(record)

    @property
    def progress(self) -> Progress | None:
        """`done` and `total` from its latest checkpoint, if it has given either."""
        job = self._subject(self._read())
        return Progress(done=job.progress[0], total=job.progress[1]) if isinstance(job, Task) and job.progress else None

    def _outcome(self, record: Run) -> Any:
        if record.phase is Phase.SUCCEEDED:
            with self._unless_deleted():
                return self._engine.decode(record.result)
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
        callback: Callable[[str, Any], Any] | None = None,
        on_interval: Callable[[], Any] | None = None,
        on_message: Any = None,
        **ignored: Any,
    ) -> R:
        """Wait until the job has ended, and return its result or raise its error."""
        began, limit = monotonic(), timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if workflow := replaying.get():
            return workflow.get(self.id, limit, propagate)  # type: ignore[no-any-return]
        if on_message:
            raise ImproperlyConfigured("No messages are pushed to a Job. Poll it, or use AsyncResult(job.id).")
        if self.ignored:
            return None  # type: ignore[return-value]
        while (record := self._read()).phase not in ENDED:
            refuse_to_block(record)
            pause = self._pause(record, began, limit, disable_sync_subtasks)
            if on_interval:
                on_interval()
            self._engine.sleep(min(pause, interval))
        outcome = self._outcome(record)
        self._tell_subscribers()
        if propagate and record.phase is not Phase.SUCCEEDED:
            raise outcome
        if callback:
            callback(self.id, outcome)
        return outcome  # type: ignore[no-any-return]

    wait = get

    async def aget(
        self, timeout: float | timedelta | None = None, propagate: bool = True, *, disable_sync_subtasks: bool = True
    ) -> R:
        """`get()` for async code. While it waits it holds neither the event loop nor a thread."""
        began, limit = monotonic(), timeout.total_seconds() if isinstance(timeout, timedelta) else timeout

        def look() -> float:
            if self.ignored or (record := self._read()).ended:
                return 0
            pause = self._pause(record, began, limit, disable_sync_subtasks)
            self._engine.sleep(0)
            return pause

        while pause := await off_loop(self._engine, look):
            await asyncio.sleep(min(pause, 0.2))
        return await off_loop(self._engine, partial(self.get, limit, propagate))

    def _pause(self, record: Run, began: float, limit: float | None, disable_sync_subtasks: bool) -> float:
        """How long to wait before looking at an unfinished job again. Raises if the wait has to end."""
        if self._in_outbox and self._engine.transactions.is_open():
            raise RuntimeError(f"{record} starts after this transaction commits, so it cannot be awaited in it")
        if disable_sync_subtasks:
            assert_will_not_block()
        waited = monotonic() - began
        if limit is not None and waited >= limit:
            raise TimeoutError(f"{record} is still {record.state} after {limit} s")
        return 0.001 + waited / 10

    def maybe_throw(self, propagate: bool = True, callback: Callable[[str, Any], Any] | None = None) -> Any:
        return self.get(propagate=propagate, callback=callback) if self.ready() else None

    def members(self, state: str | None = None) -> Iterator["Job[Any]"]:
        """A flow's members in order, read a page at a time. Those of a chain appear as they are sent."""
        check_state(state)
        return self._members(self._read(), state)

    def _members(self, flow: Run, state: str | None) -> Iterator["Job[Any]"]:
        tags = MEMBER_STATES if state is None else [state if state in ENDINGS else PENDING]
        store, after = self._engine.store, -1
        while flow.has_members and (parts := list_parts(store, flow.id, tags, after, PAGE)):
            after = parts[-1].position
            found = [load_member(part.data) for part in parts]
            rows = store.read([member.awaited for member in found])
            for member in found:
                row = rows.get(member.awaited)
                job = _Member(self._engine, member, load_run(row) if row else None)
                if state is None or state in ENDINGS or job.snapshot.state == state:
                    yield job

    def retry(self, *, rewind: bool | None = None) -> bool:
        """Run a failed or revoked job again, or a waiting one now. A flow resumes. Raises Superseded on an old run.

        `rewind` is for a workflow that has handled a step's error: whether to run that step again.
        """
        return self._act("retry", rewind=rewind)

    def revoke(self, terminate: bool = False, signal: str | None = None, *, free: bool = False, **ignored: Any) -> bool:
        """Cancel the job. A body that has begun runs to its end, unless `terminate` kills its process.

        Its key stays closed for its `ttl`. With `free`, the next call runs.
        """
        changed = self._act("revoke", free=free)
        if terminate:
            kill = partial(self.app.control.revoke, self._subject(self._read()).id, terminate=True, signal=signal)
            self._engine.transactions.after_commit(kill)
        return changed

    def reschedule(self, *, eta: datetime | None = None, countdown: float | timedelta | None = None) -> bool:
        """Move a waiting job to this time, or to this long from now."""
        if (eta is None) == (countdown is None):
            raise BadArguments("reschedule() takes either eta= or countdown=")
        set_timing(when := JobSpec(), {"eta": eta, "countdown": countdown}, self.app)
        return self._act("reschedule", when=when)

    def resolve(self, result: Any = None) -> bool:
        """Declare the job done, with this result. Flows that wait for it go on."""
        return self._act("resolve", result=codec.dumps(result, self.app.conf.result_serializer, "The result"))

    def forget(self) -> bool:
        """Delete the job, so that its key can run again. Raises InProgress while it runs."""
        return self._act("forget")

    def _act(self, name: str, **details: Any) -> bool:
        return act(self._engine, Action(name=name, run=self._id, **details))


class _Member(Job[Any]):
    """A member as its flow remembers it, even if its own run has since been pruned.

    One that opened batches has the state of the wait for them, and that is what is retried or revoked.
    """

    def __init__(self, engine: Engine, member: Member, record: Run | None) -> None:
        self._member = member
        super().__init__(engine, member.run, remembered(member, record))
        self._id = member.awaited

    def _subject(self, record: Run) -> Run:
        return (self._engine.read(self._member.run) if self._member.batch_wait else None) or record

    def _read(self) -> Run:
        return remembered(self._member, self._engine.read(self._id))


def _moment(time: int) -> datetime | None:
    return datetime.fromtimestamp(time / SECOND, timezone.utc) if time else None


def _unpickled(id: str) -> Job[Any]:
    return Job(Engine.of(), id)
