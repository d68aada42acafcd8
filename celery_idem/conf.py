"""Reads and checks the `idem` setting."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from .errors import ConfigError, to_seconds
from .model.limits import as_limits
from .model.retry import as_policies

Check = Callable[[Any, str], Any]
UNSET = ""  # For `scope`, where None says that headers never separate work.


def _text(pattern: str, meaning: str) -> Check:
    def check(value: object, name: str) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            shown = re.sub(r"(?<=//).*@", "***@", repr(value))
            raise ConfigError(f"{name} must be {meaning}, not {shown}")
        return value

    return check


def _priority(value: object, name: str) -> int:
    if type(value) is not int or not 0 <= value <= 255:
        raise ConfigError(f"{name} must be a whole number from 0 to 255, not {value!r}")
    return value


def _time_limit(value: object, name: str) -> float | None:
    return None if value is None else to_seconds(value, name)


def _scope(value: object, name: str) -> object:
    if value is None or callable(value):
        return value
    return _text(r"\w+([.:]\w+)+", "a function, its dotted path or None")(value, name)


def _checked(value: object, name: str, checks: Mapping[str, Check]) -> dict[str, Any]:
    for key, _ in _items(value, name):
        if key not in checks:
            raise ConfigError(f"{name} has an unknown key {key!r}; it takes {', '.join(checks)}")
    return {key: checks[key](item, f"{name}[{key!r}]") for key, item in _items(value, name)}


def _items(value: object, name: str) -> Iterable[tuple[Any, Any]]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a dict, not {type(value).__name__}")
    return value.items()


def _tasks(value: object, name: str) -> dict[str, dict[str, Any]]:
    return {
        _NAME(pattern, f"A key of {name}"): _checked(options, f"{name}[{pattern!r}]", TASK_OPTIONS)
        for pattern, options in _items(value, name)
    }


_NAME = _text(r".+", "a name")
ROUTING: dict[str, Check] = {
    "queue": _NAME,
    "exchange": _NAME,
    "routing_key": _NAME,
    "priority": _priority,
    "time_limit": _time_limit,
    "soft_time_limit": _time_limit,
}
TASK_OPTIONS: dict[str, Check] = {**ROUTING, "retry": as_policies, "limit": as_limits}
_SETTINGS: dict[str, Check] = {
    "store": _text(r"django|(unix|rediss?(\+sentinel|\+cluster)?)://.*", '"django" or a Redis URL'),
    "database": _NAME,
    "prefix": _text(r"[\w.:-]+", "letters, digits and . : - _"),
    "lease": lambda value, name: to_seconds(value, name, least=2),
    "keep_failed": to_seconds,
    "keep_history": to_seconds,
    "scope": _scope,
    "tasks": _tasks,
}


@dataclass(frozen=True)
class Settings:
    store: str
    database: str = "default"
    prefix: str = "idem"
    lease: float = 30
    keep_failed: float = 180 * 86400
    keep_history: float = 86400
    scope: Callable[[], str | None] | str | None = UNSET
    tasks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def parse(cls, value: object) -> "Settings":
        settings = _checked({} if value is None else value, "CELERY_IDEM", _SETTINGS)
        if "store" not in settings:
            raise ConfigError("CELERY_IDEM['store'] (app.conf.idem) is required: \"django\" or a Redis URL")
        return cls(**settings)

    def for_task(self, name: str) -> dict[str, Any]:
        """A task's options. For each one, its exact name beats a glob, and a longer glob a shorter one."""
        options: dict[str, Any] = {}
        for pattern in sorted(self.tasks, key=lambda pattern: (pattern == name, len(pattern))):
            if pattern == name or fnmatchcase(name, pattern):
                options.update(self.tasks[pattern])
        return options
