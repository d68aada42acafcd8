"""Answers each call of a workflow's function: from the journal, or else by recording the call and waiting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any, NoReturn

from celery.exceptions import TimeoutError
from msgspec.structs import replace

from ..errors import BadArguments, Cancelled, FlowError, InProgress, StoreUnavailable
from ..machine.members import error_of
from ..machine.progress import Ending, Progress, Send
from ..model import codec
from ..model.interests import Member
from ..model.rows import REVOKED, SECOND, SUCCESS
from ..model.runs import Mode
from ..model.specs import JobSpec
from ..model.stored import encode
from ..model.workflows import CALL, Call, Wait, Workflow, is_settled
from ..stores import Part
from . import asking, guards
from .current import Calls, note_sender
from .engine import local_jobs
from .execution import Execution
from .guards import Suspended
from .handling import Errors, is_being_handled, is_open_failure
from .holder import Holder
from .journal import Journal, read_parts

UNSAVED = 100  # Remembered values wait for the next commit, unless there are this many.
SWALLOWED = 100  # Calls after a wait, from which on the function counts as being in an endless loop.
SKIPS = 100  # In eager mode, a workflow that sleeps without end is left waiting after this many waits.
PASSING = (StoreUnavailable, InProgress)  # From `remember` or a Batch, these end the pass and not the workflow.


class Answers:
    def __init__(self, execution: Execution, holder: Holder) -> None:
        self._run, self._holder, self.engine, flow = execution, holder, execution.engine, holder.flow
        self._journal, self.progress = Journal(flow, []), Progress(flow.size, flow.inserted)
        self._asked, self.errors = asking.Asked(flow), Errors()
        self._slots: dict[str, str] = {}  # For the ids of the jobs that it has started.
        self._again: set[str] = set()  # The failed steps that it has been asked to send again.
        self._must_cancel = flow.interrupted is not None  # It was revoked, and has yet to raise Cancelled.
        self._revocation: Cancelled | None = None  # Once it has raised that.
        self.fault: Exception | None = None  # A guard's error. It fails the workflow even if the function catches it.
        self._thread = get_ident()
        self.suspended, self.swallowed, self._skips = False, 0, 0

    @property
    def job(self) -> Workflow:
        return self._holder.flow

    def read_journal(self) -> None:
        if self.job.size:
            self._journal = Journal(self.job, self.engine.patiently(partial(read_parts, self.engine.store, self.job)))
        if self.job.mode in (Mode.RESUMED, Mode.RETRIED):
            self._again = {slot for slot, step in self._journal.entries.items() if is_open_failure(step)}

    def is_revocation(self, error: BaseException) -> bool:
        """It is the Cancelled that `revoke()` has caused, and not that of a revoked step in the handler."""
        was_raised = self.job.interrupted is not None and not self._must_cancel
        return was_raised and isinstance(error, Cancelled) and not self.errors.is_of_a_step(error)

    def ending(self) -> Ending:
        return self.errors.ending(self._journal, is_fault=bool(self.fault) or not self._run.begun)

    # The function's calls.

    def step(self, spec: JobSpec) -> Any:
        with self._calling():
            slot = self._match(spec)
            return self._outcome(slot, self._await(slot, self._send(slot, spec)))

    def start(self, specs: Sequence[JobSpec], bulk: bool) -> list[str]:
        """Send jobs without waiting for them. Returns their ids."""
        with self._calling():
            slots = [self._match(spec) for spec in specs]
            sent = [self._send(slot, spec, is_delay=not bulk) for slot, spec in zip(slots, specs, strict=True)]
            if any(sent):
                self._commit_progress()
            return [self._started(slot) for slot in slots]

    def adopt(self, subject: str, key: str, make: Callable[[], str]) -> str:
        """The same for a job that `make` sends by other means. Should this process die, it is called again."""
        with self._calling():
            slot, id = self._locate(subject, key), ""
            if slot not in self._journal.entries:
                self._cancel_if_revoked()
                if self.progress.handled:
                    self._commit_progress()
                with self._guarding():
                    id = self._apart(slot, make)
            if self._send(slot, None, id):
                self._commit_progress()
            return self._started(slot)

    def get(self, id: str, timeout: float | None, propagate: bool) -> Any:
        with self._calling():
            if not (slot := self._slots.get(id)):
                self.refuse(f"waits for job {id}, which is none of its steps. Send that call from the workflow too.")
            step = self._await(slot, False, timeout)
            try:
                return self._outcome(slot, step)
            except Exception as error:
                if propagate:
                    raise
                return error

    def wait(self, subject: str, what: str, call: Call, seconds: float | None) -> Any:
        """Sleep, or wait for an event. `call` has its end, unless that is so many seconds from now."""
        with self._calling():
            slot = self._locate(subject, what)
            self._skips += 1
            if not _is_done(self._journal.entries.get(slot)):
                self._cancel_if_revoked()
                if slot not in self._journal.entries:
                    until = call.until if seconds is None else self._in(seconds)
                    if until and local_jobs.get() is not None and self._skips <= SKIPS:
                        until = self._in(0)  # As in Celery's eager mode, no time is waited for.
                    self._add(slot, replace(call, until=until))
                call = self._recorded(slot)
                self._commit_progress(Wait(call=slot, until=call.until, channel=call.channel))
            return self.engine.decode(value) if (value := self._recorded(slot).value) else None

    def remember(self, subject: str, name: str, what: str, function: Callable[[], Any]) -> Any:
        with self._calling():
            slot, call = self._locate(subject, what), Call(kind="remember", name=name, done=True)
            if slot not in self._journal.entries:
                if self.progress.handled or len(self.progress.calls) >= UNSAVED:
                    self._commit_progress()  # The function may act on an error, so that error must be final first.
                try:
                    value = self._apart(slot, function)
                except Exception as error:  # It is recorded only if the workflow goes on, so a retry calls it again.
                    failure = self._run.secrets.failure(codec.dump_error(error))
                    self.errors.raised(error, slot, replace(call, error=failure))
                    raise
                with self._guarding():
                    serializer = self._run.config.result_serializer
                    text = codec.dumps(value, serializer, f"What {self.job} remembers of {name}")
                self._add(slot, replace(call, value=text))
            if (call := self._recorded(slot)).error:
                raise codec.load_error(call.error)
            return self.engine.decode(call.value)

    def refuse(self, deed: str) -> NoReturn:
        self._fail(FlowError(f"{self.job} {deed}"))

    # What they share.

    @contextmanager
    def _calling(self) -> Iterator[None]:
        if self.suspended or self.fault:
            self.swallowed += 1
            if self.swallowed >= SWALLOWED:
                guards.force_out(type(self._run)._call)
            raise Suspended
        if get_ident() != self._thread:
            self.refuse("makes a call from another thread. For work side by side, use .delay() and .get().")
        if self.engine.transactions.is_open():
            self.refuse(
                "makes a call inside a transaction, which cannot stay open while it waits. "
                "Put the transaction into a task, with atomic=True."
            )
        if self._revocation and not is_being_handled(self._revocation):
            # An `except Exception` in a billing loop would otherwise go on charging a customer who has cancelled.
            self.refuse(
                "was revoked, but has caught Cancelled and makes a call after that `except` block. "
                "Clean up inside an `except Cancelled` block, and end that with `raise`."
            )
        reset = guards.replaying.set(None)
        try:
            self.act_on_errors()
            if self.job.interrupted is not None and not self._must_cancel:
                self.errors.handler = self.job.interrupted
            yield
        finally:
            guards.replaying.reset(reset)

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        self.fault = self.fault or error
        raise error

    def act_on_errors(self) -> None:
        for slot, entry in self.errors.handle(self._journal):
            if isinstance(entry, Call):
                self._add(slot, entry)
                continue
            self._asked.failed(slot)
            if not entry.withdrawn:
                self.progress.handled.append((slot, self._journal.positions[slot], entry))

    def _cancel_if_revoked(self) -> None:
        if self._must_cancel:
            self._must_cancel, self._journal.horizon = False, float("inf")
            self._asked = asking.Asked(self.job)  # The handler may need a job that was called off.
            self._revocation = Cancelled(f"{self.job} was revoked")
            raise self._revocation

    def _locate(self, subject: str, what: str) -> str:
        try:
            return self._journal.match(subject, what)
        except FlowError as error:
            self._fail(error)

    def _place(self, slot: str) -> int:
        if slot not in self._journal.positions:
            with self._guarding():
                self._journal.add(slot)
            self.progress.size, self.progress.inserted = self._journal.size, self._journal.inserted
        return self._journal.positions[slot]

    def _add(self, slot: str, call: Call) -> None:
        self.progress.calls.append(Part(self.job.id, slot, CALL, self._place(slot), encode(call)))
        self._journal.entries[slot] = call

    def _recorded(self, slot: str) -> Call:
        call = self._journal.entries[slot]
        assert isinstance(call, Call)
        return call

    def _apart(self, slot: str, function: Callable[[], Any]) -> Any:
        """Later passes skip this function, so its PER_CALL calls must not use up the workflow's numbers."""
        calls, self._run.calls = self._run.calls, Calls(self.job.seed + slot)
        try:
            return function()
        except PASSING as error:
            self._fail(error)
        finally:
            self._run.calls = calls

    def _in(self, seconds: float) -> int:
        return self.engine.patiently(self.engine.clock.now) + round(seconds * SECOND) - (seconds == 0)

    def _match(self, spec: JobSpec) -> str:
        slot = self._locate(asking.subject(spec), spec.key + spec.fingerprint)
        self._run.secrets.add_stored(spec.names, spec.args, spec.headers)  # The workflow's own outcome may repeat them.
        if slot not in self._journal.entries:
            self._cancel_if_revoked()
        try:
            self._asked.add(slot, spec)
        except BadArguments as error:
            self._fail(error)
        return slot

    def _send(self, slot: str, spec: JobSpec | None, run: str = "", is_delay: bool = False) -> bool:
        """Returns whether there is anything to commit."""
        if slot in self._journal.entries and (slot not in self._again or self._must_cancel):
            return False
        self._again.discard(slot)
        if spec:
            note_sender(spec)
            asking.hand_down(self._run, spec)
        self.progress.sends.append(Send(slot, self._place(slot), spec, run, is_delay))
        return True

    def _started(self, slot: str) -> str:
        if isinstance(step := self._journal.entries[slot], Call):
            return step.value
        if not step.run:  # It was refused.
            self._outcome(slot, step)
        self._slots[step.run] = slot
        return step.run

    def _await(self, slot: str, sent: bool, timeout: float | None = None) -> Member:
        journal, wait = self._journal, Wait(member=slot)
        if timeout is not None:
            wait.call = journal.match("get()", slot, guarded=False)
        while wait.call not in journal.entries:
            step = journal.entries.get(slot)
            settled = isinstance(step, Member) and is_settled(step) and not sent
            if isinstance(step, Member) and settled and not (self._must_cancel and is_open_failure(step)):
                return step
            self._cancel_if_revoked()
            if timeout is not None and not wait.until:
                before = self.job.wait
                wait.until = before.until if before and before.call == wait.call else self._in(timeout)
            self._commit_progress(wait)
            sent = False
        raise TimeoutError(f"A job of {self.job} has not ended after {timeout} s")

    def _outcome(self, slot: str, step: Member) -> Any:
        if step.state == SUCCESS:
            with self._guarding():
                return self.engine.patiently(partial(self.engine.decode, step.result))
        error = codec.load_error(error_of(step))
        was_called_off = step.state == REVOKED and self._journal.positions[slot] < (self.job.interrupted or 0)
        if not was_called_off:
            self.errors.raised(error, slot, step)
        raise error

    def _commit_progress(self, wait: Wait | None = None) -> None:
        progress, journal = self.progress, self._journal
        try:
            parts = self._holder.commit(progress, wait)
        except Exception as error:
            self.progress = Progress(self.job.size, self.job.inserted)
            self._fail(error)
        if parts is None:
            self.suspended = True
            raise Suspended
        for part in parts:
            journal.learn(part)
        journal.size = self.job.size
        self.progress = Progress(journal.size, journal.inserted)


def _is_done(entry: Member | Call | None) -> bool:
    return isinstance(entry, Call) and entry.done
