"""Refuses one of Celery's own chains if it asks twice for a keyed job. Such a chain exists only in its messages."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..errors import BadArguments
from ..model import repeats
from ..model.specs import JobSpec
from ..runtime.calls import always_new, is_idempotent
from ..runtime.engine import Engine

ASKED = "celery_idem_asked"  # The header with the keys that earlier steps of this step's task have had.


def checked(
    engine: Engine, spec: JobSpec, options: Mapping[str, Any], request: dict[str, Any], refusal_key: str | None
) -> JobSpec:
    """The step's spec. With no sender left to raise to, a repeat becomes a failed job under `refusal_key`."""
    try:
        if rest := _rest(engine, spec, request["task"], options):
            request["chain"] = rest
    except BadArguments as error:
        if not refusal_key:
            raise
        return repeats.refused(spec, refusal_key, error)
    return spec


def _rest(engine: Engine, spec: JobSpec, name: str, options: Mapping[str, Any]) -> list[Any]:
    """The steps that follow this one, last first. The next one of the same task is told which keys have been had."""
    rest = list(options.get("chain") or ())
    note = (options.get("headers") or {}).get(ASKED)
    # A task may hand its headers on to another call, which is no step of this chain.
    asked = note["keys"] if note and note["id"] == options.get("task_id") else []
    if repeats.is_remembered(spec):
        if spec.key in asked:
            raise repeats.asked_twice(spec)
        asked = [*asked, spec.key]
    _check_known(engine, spec, name, rest)
    if asked and (later := [position for position, sig in enumerate(rest) if sig["task"] == name]):
        sig = rest[later[-1]]
        headers = {**(sig["options"].get("headers") or {}), ASKED: {"id": sig["options"].get("task_id"), "keys": asked}}
        rest[later[-1]] = {**sig, "options": {**sig["options"], "headers": headers}}
    return rest


def _check_known(engine: Engine, spec: JobSpec, name: str, rest: list[Any]) -> None:
    """Steps that take no result can be compared before any of them runs."""
    known = [sig for sig in rest if sig.get("immutable") and is_idempotent(engine.app.tasks.get(sig["task"]))]
    counts, steps = Counter([name, *(sig["task"] for sig in known)]), [spec]
    for sig in known:
        if counts[sig["task"]] > 1:
            with suppress(BadArguments):  # That step fails in its turn.
                options = {"scope": spec.scope or None, **sig["options"]}
                steps.append(engine.configs[sig["task"]].spec(sig["args"], sig["kwargs"], options, always_new))
    repeats.check(steps)
