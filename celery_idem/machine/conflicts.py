"""Finds calls that share a key with other work, and so must not be merged into it."""

from collections.abc import Iterator, Sequence

from ..errors import KeyConflict
from ..model.headers import differing
from ..model.runs import Flow, Run
from ..model.specs import JobSpec
from . import steps
from .transaction import Transaction


def check_headers(tx: Transaction, run: Run, spec: JobSpec) -> None:
    """Without scopes, a header may be all that tells one tenant's call from another's."""
    if spec.scope is not None or tx.world.settings.scope is None:
        return
    stored: JobSpec | Run = run
    if isinstance(run, Flow) and spec.steps:
        stored = JobSpec(steps=steps.every(tx, run))
    for name in _differing(stored, spec):
        raise KeyConflict(
            f"{run} has this key, but was sent with another value of the header {name!r}. If that names a tenant, "
            "set CELERY_IDEM['scope'] to a function that returns it. If headers never separate work, set it to None."
        )


def _differing(stored: JobSpec | Run, spec: JobSpec) -> Iterator[str]:
    if spec.steps:
        inner: Sequence[JobSpec] = stored.steps if isinstance(stored, JobSpec) else ()
        for old, new in zip(inner, spec.steps, strict=False):
            yield from _differing(old, new)
    elif not spec.numbered:
        yield from differing(stored.headers, spec.headers)
