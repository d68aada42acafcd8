"""The life of one pass of a workflow under its lease: its commits, its waits, and the steps that it runs on the way.

Where the worker may run a step itself, the commit that parks the workflow also leases that step, and the commit that
records the step takes the workflow back. The function's frame stays, so a long row of steps needs few replays.
"""

import sys
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from math import inf
from time import monotonic
from typing import NamedTuple

from ..machine import attempts
from ..machine.limiter import pause_id
from ..machine.progress import Progress, record
from ..machine.transaction import Transaction
from ..model.rows import Phase
from ..model.runs import Mode, Record, Task
from ..model.workflows import Wait, Workflow
from ..stores import Part
from .engine import Done
from .execution import Execution
from .waker import SLICE

STAY = 10  # A pass runs steps for this many times as long as a new pass would take to get back to where it began.
TRIPS = 3  # What a new pass needs besides its replay: a message, a claim and a read.


class Host(NamedTuple):
    """What a worker's slice lets a pass do."""

    can_run: Callable[[Task], bool]
    run: Callable[..., Execution | None]  # Takes a leased step, `cached` and `then`.
    longest: float  # The seconds after which a step would be short of its time limit.


class Holder:
    """Commits for a pass. `then` takes the slice's next job in the last commit, which becomes `execution.done`."""

    def __init__(self, execution: Execution, then: Callable[[Transaction], None] | None, host: Host | None) -> None:
        self._execution, self._engine, self._then, self._host = execution, execution.engine, then, host
        self._token = execution.job.token
        self._context = copy_context()  # A step must not see what the workflow's code has set, such as a language.
        self._began, self._deadline = monotonic(), inf
        # A commit may be decided several times. These are from its latest decision.
        self._parts: list[Part] | None = None
        self._step: Task | None = None
        self._handed_over = False

    @property
    def flow(self) -> Workflow:
        assert isinstance(self._execution.job, Workflow)
        return self._execution.job

    def commit(self, progress: Progress, wait: Wait | None) -> list[Part] | None:
        """Returns the parts that have changed, if the pass still has the workflow, and any wait is over."""
        claimed, slots = self.flow, [send.slot for send in progress.sends]
        slots += filter(None, (wait.call, wait.member) if wait else ())
        recorded: Workflow | None = None

        def decide(tx: Transaction) -> None:
            nonlocal recorded
            recorded = record(tx, claimed, progress, wait)

        def last(tx: Transaction) -> None:
            self._parts, self._step, self._handed_over = None, None, False
            if recorded and not wait:
                self._parts = _read(tx, claimed, slots)
            elif recorded and not self._take_back(tx, recorded, slots) and not self._take_step(tx, slots):
                self._hand_over(tx)

        asked = monotonic()
        done = self._engine.patiently(partial(self._engine.transact, decide, [claimed], last=last))
        if self._deadline == inf and self._host:
            new_pass = asked - self._began + TRIPS * (monotonic() - asked)
            self._deadline = self._began + max(SLICE, STAY * new_pass)
        self._note(done)
        return self._run_step(self._step, slots) if self._step else self._parts

    def _note(self, done: Done[None] | Done[bool]) -> None:
        if flow := next((record for record in done.written if record.id == self.flow.id), None):
            assert isinstance(flow, Workflow)
            self._execution.job = flow
        if self._handed_over:
            self._execution.done = Done(True, done.written, done.claimed)

    def _hand_over(self, tx: Transaction) -> None:
        if self._then:
            self._then(tx)
            self._handed_over = True

    def _take_back(self, tx: Transaction, flow: Workflow | None, slots: Sequence[str]) -> bool:
        """Lease the workflow again if its wait is over. After a revocation or a retry it needs a new pass."""
        if not flow or flow.phase is not Phase.READY or flow.mode is not Mode.RUN or flow.limits:
            return False
        if flow.interrupted != self.flow.interrupted:
            return False
        attempts.take(tx, flow, self._token)
        self._parts = _read(tx, flow, slots)
        return True

    def _take_step(self, tx: Transaction, slots: Sequence[str]) -> bool:
        # Inside an `except` block, the step would take the workflow's error for the cause of its own.
        if not self._host or sys.exc_info()[0] or monotonic() >= min(self._deadline, self._began + self._host.longest):
            return False
        for job in tx.ready():
            awaited = type(job) is Task and any(i.flow == self.flow.id and i.slot in slots for i in job.interests)
            if awaited and isinstance(job, Task) and self._host.can_run(job):
                if tx.get(pause_id(job.task), Record, guess=True):
                    return False
                attempts.take(tx, job, self._token)
                self._step = job
                return True
        return False

    def _run_step(self, step: Task, slots: Sequence[str]) -> list[Part] | None:
        assert self._host
        parked, asked = self.flow, False

        def then(tx: Transaction) -> None:
            nonlocal asked
            self._parts, self._handed_over, asked = None, False, True
            flow = tx.get(parked.id, Workflow)
            if not (flow and flow.turn == parked.turn and self._take_back(tx, flow, slots)):
                self._hand_over(tx)

        run = self._context.copy().run(self._host.run, step, cached=[parked], then=then)
        if run and run.done and asked:
            self._note(run.done)
        else:  # An atomic step is recorded in its own transaction, which takes nothing else along.
            self._note(self._engine.patiently(partial(self._engine.transact, then)))
        return self._parts


def _read(tx: Transaction, flow: Workflow, slots: Sequence[str]) -> list[Part]:
    tx.load_parts(flow.id, slots)
    return [part for slot in slots if (part := tx.part(flow.id, slot))]
