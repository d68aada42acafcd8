"""Masks what format 1 recorded in clear, as this release would have when it recorded it."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from ...model import codec
from ...model.interests import Member
from ...model.masking import MASK, Secrets
from ...model.runs import Run, Task
from ...model.specs import Failure
from . import format1
from .reader import Reader

DEEPEST = 20


class Masks:
    """The secrets of one record: those of its own call or steps, and of the jobs whose outcome it repeats."""

    def __init__(self, reader: Reader, old: format1.Record | None) -> None:
        self._reader, self._secrets = reader, Secrets()
        self._complete = old is not None  # Otherwise nobody can tell what is secret in its errors.
        if old:
            self._add_record(old, 0)

    def _add_record(self, old: format1.Record, depth: int) -> None:
        reader = self._reader
        if old.kind in ("task", "away", "undo") or old.names:
            self._complete &= self._secrets.add_stored(old.names, reader.value(old, "args"), old.headers)
        if old.kind == "task":
            return
        if old.kind != "batch" and old.size <= format1.GROUP_PAGE:
            self._add_orders(reader.steps(old))
        for member in reader.first_failed(old) if depth < DEEPEST else ():
            if job := reader.record(member.job):
                self._add_record(job, depth + 1)
            elif old.kind == "batch":
                self._complete = False

    def _add_orders(self, orders: Iterable[format1.Order]) -> None:
        for order in orders:
            if order.kind == "task":
                self._complete &= self._secrets.add_stored(order.names[order.partial :], order.args, order.headers)
            self._add_orders((*order.steps, *filter(None, [order.undo])))

    def _failure(self, failure: Failure | None, other_call: bool = False) -> Failure | None:
        if failure and (other_call or not self._complete) and not failure.module.startswith("celery_idem"):
            return replace(failure, message=MASK, traceback="", unmasked=failure.message)
        return failure and self._secrets.failure(failure)

    def result(self, text: str) -> str:
        return text and self._secrets.result(text)

    def run(self, run: Run) -> None:
        run.error = self._failure(run.error)
        # The attempts before its last revival may have had another password, which is no longer stored.
        earlier = len(run.history) - run.attempts if self._secrets.values else 0
        run.history = tuple(
            replace(attempt, error=self._failure(attempt.error, number < earlier))
            for number, attempt in enumerate(run.history)
        )

    def member(self, member: Member, job: format1.Record | None, in_batch: bool) -> None:
        """A flow's copy. Only a batch has no steps that tell a forgotten member's secrets."""
        if member.error or member.result not in ("", "null"):
            own = Masks(self._reader, job)
            own._secrets.values |= self._secrets.values
            own._complete = own._complete if job else self._complete and not in_batch
            member.error, member.result = own._failure(member.error), own.result(member.result)

    def take_from_chain(self, old: format1.Record, run: Task) -> None:
        """Format 1 put the result before a step among its arguments, with any secret that it repeats."""
        for waiter in old.waiters[:1]:
            if waiter.kind == "chain" and waiter.position > 0 and (chain := self._reader.flow_of(waiter)):
                secrets = Masks(self._reader, chain)._secrets
                self._secrets.values |= secrets.values
                with suppress(Exception):
                    if codec.SECRET in secrets.result(codec.dumps(codec.loads(run.args)[0][0])):
                        run.args += codec.SECRET
