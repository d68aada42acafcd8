"""Finds calls that share a key with other work, and so must not be merged into it."""

from collections.abc import Iterable, Iterator, Sequence

from ..errors import KeyConflict
from ..model import repeats
from ..model.headers import differing, has_own
from ..model.interests import load_member
from ..model.keys import digest
from ..model.rows import SUCCESS
from ..model.runs import Chain, Flow, Run
from ..model.specs import JobSpec, Kind
from ..stores import Part
from . import steps
from .transaction import Transaction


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


def unless_repeated(tx: Transaction, chain: Chain, step: JobSpec) -> JobSpec:
    """The chain's next step, or a job that fails in its place if it, or a chain round it, has had that job already."""
    done = tx.holder(step.key, guess=True) if repeats.is_remembered(step) else None
    if not (done and done.succeeded):
        return step
    asked = set(_keys(tx, done.id, done.size)) if isinstance(done, Chain) else {step.key}
    outer: Chain | None = chain
    while outer and not outer.ended:
        if not asked.isdisjoint(_keys(tx, outer.id, outer.cursor - 1)):
            return repeats.refused(step, digest(step.key, chain.seed, str(chain.cursor)), repeats.asked_twice(step))
        outer = tx.peek(outer.parent, Chain)
    return step


def _keys(tx: Transaction, chain: str, below: int) -> Iterator[str]:
    """The keys of the jobs that a chain has had before a position, with those of the chains in it."""
    for part in tx.tagged(chain, [SUCCESS], -1, below) if below > 0 else ():
        if part.position < below:
            member = load_member(part.data)
            if member.task == Kind.CHAIN.task and (inner := tx.peek(member.run, Chain)):
                yield from _keys(tx, inner.id, inner.size)
            else:
                yield member.key
