"""The `Limit` option. What enforces it is in machine/gates.py."""

import re
from dataclasses import dataclass

from .errors import ConfigError

_PERIODS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Limit:
    """A limit across all workers, for each value of the parameter `per`, shared by tasks with one `name`."""

    concurrency: int | None = None
    rate: str | None = None
    per: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if self.concurrency is not None and (type(self.concurrency) is not int or self.concurrency < 1):
            raise ConfigError(f"Limit.concurrency must be a whole number from 1, not {self.concurrency!r}")
        for part in ("per", "name"):
            if not isinstance(getattr(self, part), str | None):
                raise ConfigError(f"Limit.{part} must be text, not {getattr(self, part)!r}")
        self.interval()

    def interval(self) -> float:
        """The seconds between two starts, or 0 without a rate."""
        if self.rate is None:
            return 0
        match = re.fullmatch(r"(\d+(?:\.\d+)?)/([smhd])", str(self.rate).replace(" ", ""))
        if not match or not float(match[1]):
            raise ConfigError(f'Limit.rate must look like "20/s", "100/m", "5/h" or "1/d", not {self.rate!r}')
        return _PERIODS[match[2]] / float(match[1])


def as_limit(value: object, name: str) -> Limit | None:
    if not isinstance(value, Limit | None):
        raise ConfigError(f"{name} must be a Limit, not {value!r}")
    return value
