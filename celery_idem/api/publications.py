"""The side of an `Event` with a `key`: its publications are kept, and workflows can wait for them."""

import enum
from collections.abc import Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from ..errors import BadArguments, ConfigError
from ..model import codec
from ..model.keys import canonical, digest
from ..model.rows import Lane
from ..model.specs import JobSpec, Kind
from ..model.workflows import Call
from ..runtime.engine import Engine
from .workflow import current_pass, seconds_of

_keys: dict[str, str] = {}


def declare(event: str, key: str | None) -> str | None:
    """Events with one name are one event, so a publisher that names no key still reaches the workflows."""
    if key is not None:
        if not isinstance(key, str) or not key:
            raise ConfigError(f"The key of the event {event} must be the name of one argument, not {key!r}")
        if _keys.setdefault(event, key) != key:
            raise ConfigError(f"The event {event} has the key {_keys[event]!r} elsewhere, so it cannot have {key!r}")
    return key


def specs(
    engine: Engine, event: str, options: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[JobSpec]:
    """The job that keeps a publication, if the event has a key."""
    if not (key := _keys.get(event)):
        return []
    if len(args) + (key in kwargs) != 1:
        raise BadArguments(f"Publish {event} with its key {key!r} once, first or by name, and all else by name")
    named = {key: args[0], **kwargs} if args else dict(kwargs)
    text, scope = _as_text(event, key, named[key]), engine.scopes.of(options)
    spec = JobSpec(kind=Kind.PUBLICATION, lane=str(Lane(f"event:{event}")), ttl=0, scope=scope)
    spec.channel = _channel(event, scope, text)
    spec.args = codec.dumps(((), named), engine.app.conf.task_serializer, f"The arguments of {event}")
    spec.key = digest(spec.channel, canonical({**named, key: text}))
    return [spec]


def wait(
    event: str, key: str | None, options: Mapping[str, Any], value: Any, timeout: float | timedelta | None
) -> dict[str, Any] | None:
    current = current_pass(f"Waiting for {event}", "A task can subscribe to the event instead.")
    if not key:
        current.refuse(f"waits for {event}, which has no key. Name the argument to wait by: Event({event!r}, key=...).")
    text, scope = _as_text(event, key, value), current.engine.scopes.of(options)
    seconds = None if timeout is None else seconds_of(timeout, f"The timeout for {event}")
    call = Call(kind="event", name=event, channel=_channel(event, scope, text), key=(key, codec.dumps(value)))
    call.scope = scope
    published = current.wait(f"{event}.wait()", call.channel, call, seconds)
    return published[1] if published else None


def _channel(event: str, scope: str | None, text: str) -> str:
    return digest("channel", event, scope or "", text)


def _as_text(event: str, key: str, value: Any) -> str:
    """A webhook's "42" is the model's 42."""
    value = value.value if isinstance(value, enum.Enum) else value
    if isinstance(value, bool) or not isinstance(value, str | int | UUID | Decimal) or value == "":
        raise BadArguments(f"The {key} of {event} must be text, a whole number or a UUID, not {value!r:.80}")
    return str(value)
