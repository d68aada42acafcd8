"""A chain may ask only once for a keyed job: skipping the second step loses it, and running it may charge twice."""

from collections.abc import Iterable

from msgspec.structs import replace

from ..errors import BadArguments
from . import codec
from .rows import Lane
from .specs import JobSpec, Kind


def is_remembered(spec: JobSpec) -> bool:
    """Asking for it again would be merged into its success."""
    return bool(spec.ttl) and not (spec.numbered or spec.partial)


def asked_twice(spec: JobSpec) -> BadArguments:
    return BadArguments(
        f"A chain asks twice for the same job of {Lane.parse(spec.lane).task}, which would run only once. "
        "Give the two steps different arguments or idempotency keys, or give the task ttl=0 or the key PER_CALL."
    )


def refused(spec: JobSpec, key: str, error: BadArguments) -> JobSpec:
    """A job that fails in the step's place."""
    return replace(spec, key=key, error=codec.dump_error(error), stays_failed=True)


def check(steps: Iterable[JobSpec], in_order: bool = True) -> dict[str, JobSpec]:
    """Raise if steps repeat a job whose key is known already. Returns those jobs. A group's members may share one."""
    asked: dict[str, JobSpec] = {}
    for step in steps:
        if step.steps:
            own = check(step.steps, step.kind is Kind.CHAIN)
        else:
            own = {step.key: step} if step.args and is_remembered(step) else {}
        for key in own if in_order else ():
            if key in asked:
                raise asked_twice(own[key])
        asked.update(own)
    return asked
