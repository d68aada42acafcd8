"""The `Limit` option. What enforces it is in machine/limiter.py."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..errors import ConfigError, to_seconds
from .rows import SECOND
from .specs import LimitSpec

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
            if not isinstance(value := getattr(self, part), str | None) or value == "":
                raise ConfigError(f"Limit.{part} must be a name, not {value!r}")
        to_seconds(self.interval(), f"The time between two starts at Limit.rate {self.rate!r}")

    def interval(self) -> float:
        """The seconds between two starts, or 0 without a rate."""
        if self.rate is None:
            return 0
        match = re.fullmatch(r"(\d+(?:\.\d+)?)/([smhd])", str(self.rate).replace(" ", ""))
        if not match or not float(match[1]):
            raise ConfigError(f'Limit.rate must look like "20/s", "100/m", "5/h" or "1/d", not {self.rate!r}')
        return _PERIODS[match[2]] / float(match[1])

    def spec(self, id: str) -> LimitSpec:
        interval = max(1, round(self.interval() * SECOND)) if self.rate else 0
        return LimitSpec(id=id, concurrency=self.concurrency or 0, interval=interval)

    def shared(self, others: Iterable["Limit | None"]) -> "Limit":
        """This limit, with the strictest concurrency and rate among those that have its name."""
        same = [self, *(other for other in others if self.name and other and other.name == self.name)]
        concurrency = min((limit.concurrency for limit in same if limit.concurrency), default=None)
        return replace(self, concurrency=concurrency, rate=max(same, key=Limit.interval).rate)


def as_limit(value: object, name: str) -> Limit | None:
    if not isinstance(value, Limit | None):
        raise ConfigError(f"{name} must be a Limit, not {value!r}")
    return value
