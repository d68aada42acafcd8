"""Finds calls that share a key with other work, and so must not be merged into it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from ..errors import KeyConflict
from ..model import repeats
from ..model.headers import differing, has_own
from ..model.interests import load_member
from ..model.keys import digest
from ..model.rows import SUCCESS
from ..model.runs import Chain, Flow, Group, Run, Task
from ..model.specs import JobSpec, Kind
from ..stores import Part
from . import interests, steps
from .transaction import Transaction

SENDERS = 20  # How far up a job's senders are followed. A job that keeps sending itself has any number.


def check_headers(tx: Transaction, run: Run, spec: JobSpec) -> None:
    """Without scopes, a header may be all that tells one tenant's call from another's."""
    if spec.scope is not None or tx.world.settings.scope is None or spec.outdates == run.id:
        return
    stored: JobSpec | Run = run
    if isinstance(run, Flow) and spec.steps:
        stored = JobSpec(steps=steps.every(tx, run))
    for name in _differing(stored, spec):
        raise KeyConflict(
            f"{run} has this key, but was sent with another value of the header {name!r}. If that names a tenant, "
            "set CELERY_IDEM['scope'] to a function that returns it. If headers never separate work, set it to None."
        )


def check_members(tx: Transaction, added_again: Iterable[tuple[Part, JobSpec]]) -> None:
    """A second tenant that opens a batch's key would otherwise take the first one's members for its own."""
    doubtful = [(load_member(part.data), spec) for part, spec in added_again if spec.scope is None and has_own(spec)]
    tx.load(member.run for member, _ in doubtful)
    for member, spec in doubtful:
        if run := tx.peek(member.run, Run):
            check_headers(tx, run, spec)


def _differing(stored: JobSpec | Run, spec: JobSpec) -> Iterator[str]:
    if spec.steps:
        inner: Sequence[JobSpec] = stored.steps if isinstance(stored, JobSpec) else ()
        for old, new in zip(inner, spec.steps, strict=False):
            yield from _differing(old, new)
    elif not spec.numbered:
        yield from differing(stored.headers, spec.headers)


def check_not_undone(tx: Transaction, done: Run) -> None:
    """On a step's second try: the undo of its first may have reversed what that had called, such as a charge."""
    sender = tx.peek(done.parent, Run)
    for _ in range(SENDERS):
        if isinstance(sender, Task) and sender.undo:
            raise KeyConflict(
                f"{done} has succeeded for {sender}, which was then undone and now asks for it again. If the undo "
                "has reversed that job, forget it and retry; the undo can forget it too. If it still stands, "
                "make it a step of its own."
            )
        sender = sender and tx.peek(sender.parent, Run)


class Repeats:
    """Finds the steps of a chain or group that a chain round them has had already, and would skip in silence."""

    def __init__(self, tx: Transaction, flow: Flow) -> None:
        self._tx, self._flow = tx, flow

    def checked(self, step: JobSpec, position: int) -> JobSpec:
        """The step, or else a job that fails in its place."""
        done = self._tx.holder(step.key, guess=True) if repeats.is_remembered(step) else None
        if not (done and done.succeeded and self._had):
            return step
        if self._had.isdisjoint(self._jobs(done) if isinstance(done, Flow) else [done.id]):
            return step
        return repeats.refused(step, digest(step.key, self._flow.seed, str(position)), repeats.asked_twice(step))

    @cached_property
    def _had(self) -> set[str]:
        found: set[str] = set()
        flow: Flow | None = self._flow
        while flow and type(flow) in (Chain, Group) and not flow.ended:
            if isinstance(flow, Chain):
                found.update(self._jobs(flow, flow.cursor - 1))
            # A chain that was retried may have gone on with a new nested flow, and is then no longer round this one.
            is_member = any(interest.flow == flow.parent for interest in interests.each(self._tx, flow))
            flow = self._tx.peek(flow.parent, Flow) if is_member else None
        return found

    def _jobs(self, flow: Flow, below: int | None = None) -> Iterator[str]:
        """The ids of the jobs that have succeeded in a flow and in the flows in it, up to a position."""
        count = flow.size if below is None else below
        for part in self._tx.tagged(flow.id, [SUCCESS], -1, count) if count > 0 else ():
            if part.position >= count:
                break
            if (member := load_member(part.data)).task not in (Kind.CHAIN.task, Kind.GROUP.task):
                yield member.run
            elif inner := self._tx.peek(member.run, Flow):
                yield from self._jobs(inner)
