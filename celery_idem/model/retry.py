"""Retry policies: which errors are tried again, how often, and after how long."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from random import SystemRandom

from ..errors import ConfigError, to_seconds, to_wait

Duration = float | timedelta
jitter = SystemRandom().uniform  # A task that seeds `random` must not line all workers up.


@dataclass(frozen=True)
class RetryPolicy:
    """How to retry the errors that match `on`. `attempts` counts the first run."""

    on: type[BaseException] | Sequence[type[BaseException]] = Exception
    attempts: int = 25
    wait: Duration | Callable[[BaseException, int], Duration] = 2
    max_wait: Duration = 3600
    no_effect: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in self._kinds):
            raise ConfigError(f"RetryPolicy.on must be exception classes, not {self.on!r}")
        if type(self.attempts) is not int or self.attempts < 1:
            raise ConfigError(f"RetryPolicy.attempts must be a whole number from 1, not {self.attempts!r}")
        if not callable(self.wait):
            to_seconds(self.wait, "RetryPolicy.wait")
        to_seconds(self.max_wait, "RetryPolicy.max_wait")

    @property
    def _kinds(self) -> tuple[type[BaseException], ...]:
        return tuple(self.on) if isinstance(self.on, Sequence) else (self.on,)

    @property
    def name(self) -> str:
        """What a job counts this policy's attempts under. It stays the same when a deploy reorders the policies."""
        return ",".join(kind.__name__ for kind in self._kinds)

    def matches(self, error: BaseException) -> bool:
        return isinstance(error, self._kinds)

    def delay(self, error: BaseException, attempt: int) -> float | None:
        """The seconds to wait after this failed attempt, or None if it was the last."""
        if attempt >= self.attempts:
            return None
        if callable(self.wait):
            return to_wait(self.wait(error, attempt), "What RetryPolicy.wait returns")
        doubled = to_seconds(self.wait, "wait") * 2.0 ** min(attempt - 1, 64)
        return min(doubled * jitter(1, 1.25), to_seconds(self.max_wait, "max_wait") * jitter(0.9, 1))


def as_policies(value: object, name: str) -> tuple[RetryPolicy, ...]:
    policies = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(policy, RetryPolicy) for policy in policies):
        raise ConfigError(f"{name} must be a RetryPolicy or a list of them, not {value!r}")
    return policies
