"""Every exception that the library raises or understands."""

from datetime import timedelta

from celery.exceptions import TaskRevokedError


class IdemError(Exception):
    """The base of this library's errors."""


class ConfigError(IdemError, ValueError):
    """A setting or a task's option is wrong."""


class BadArguments(IdemError, TypeError, ValueError):
    """A call cannot become a job: it does not fit the task, has no key, cannot be stored or is too large."""


class StoreRefused(BadArguments):
    """The store is there, but will never take this request, say because it is too large for the server."""


class StoreUnavailable(IdemError):
    """The store cannot be reached, or for now takes no such request from anyone."""


class StoreBusy(StoreUnavailable):
    """Another database transaction holds a lock on the job. Nothing was written."""


class JobNotFound(IdemError, LookupError):
    """No job has this id: it was never sent, was rolled back, or has been forgotten."""


class KeyConflict(IdemError):
    """A key was used again for other work."""


class InProgress(IdemError):
    """The job is running somewhere else."""


class Cancelled(IdemError, TaskRevokedError):  # type: ignore[misc]
    """The job was revoked."""


class Superseded(IdemError):
    """A later run has taken this run's key, so this one can no longer change."""


class OutcomeUnknown(IdemError):
    """The body was interrupted, and a person must decide whether it had its effect."""


class ResultUnavailable(IdemError):
    """The job succeeded, but its result could not be stored or read."""


class FlowError(IdemError):
    """A flow failed for a reason of its own, or could not undo all its steps."""


class Deadlock(IdemError):
    """Jobs would wait for each other for ever."""


class DamagedRecord(IdemError):
    """A stored job is corrupt, or was written by a newer release."""


class Snooze(IdemError):
    """Raise this in a task to run it again after a delay, without using an attempt."""

    def __init__(self, seconds: float | timedelta) -> None:
        super().__init__(seconds)
        self.seconds = to_wait(seconds, "Snooze")


def to_seconds(value: object, name: str, least: float = 0) -> float:
    """Check a duration that a user gave, as seconds or a timedelta."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    # The upper bound keeps every due time below the one that stands for "never".
    if isinstance(number, bool) or not isinstance(number, int | float) or not least <= number <= 50 * 365 * 86400:
        raise ConfigError(f"{name} must be seconds or a timedelta, from {least} s to 50 years, not {value!r}")
    return number


def to_wait(value: object, name: str) -> float:
    """The same for a wait that was computed, as from a deadline. One that comes out negative means now."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    return to_seconds(max(number, 0) if isinstance(number, int | float) else number, name)
