"""The `Limit` option. What enforces it is in machine/limiter.py."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from ..errors import ConfigError, to_seconds
from .rows import SECOND
from .specs import LimitSpec

_PERIODS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
MARGIN = 0.02  # Seconds. A body begins a little after its job is admitted, and not always equally soon.
SLOW = 2  # With this many seconds between starts, the time it takes to wake a worker costs little of the rate.
MOST = 10**9


@dataclass(frozen=True)
class Limit:
    """A limit across all workers, for each value of `per`, shared by tasks with one `name`."""

    concurrency: int | None = None
    rate: str | None = None
    per: str | Callable[..., Any] | None = None
    name: str | None = None
    ordered: bool = False

    def __post_init__(self) -> None:
        if self.concurrency is not None and (type(self.concurrency) is not int or not 1 <= self.concurrency <= MOST):
            raise ConfigError(f"Limit.concurrency must be a whole number from 1 to {MOST:,}, not {self.concurrency!r}")
        if not (isinstance(self.per, str | None) or callable(self.per)) or self.per == "":
            raise ConfigError(f"Limit.per must be a parameter's name or a function, not {self.per!r}")
        if not isinstance(self.name, str | None) or self.name == "":
            raise ConfigError(f"Limit.name must be a name, not {self.name!r}")
        if type(self.ordered) is not bool:
            raise ConfigError(f"Limit.ordered must be True or False, not {self.ordered!r}")
        if self.ordered and self.concurrency not in (None, 1):
            raise ConfigError("Limit.ordered runs one job at a time. Leave `concurrency` out.")
        to_seconds(self.interval(), f"The time between two starts at Limit.rate {self.rate!r}")

    def _quota(self) -> tuple[float, float]:
        """How many starts, in how many seconds."""
        match = re.fullmatch(r"(\d+(?:\.\d+)?)/([smhd])", str(self.rate).replace(" ", ""))
        if not match or not float(match[1]):
            raise ConfigError(f'Limit.rate must look like "20/s", "100/m", "5/h" or "1/d", not {self.rate!r}')
        return float(match[1]), _PERIODS[match[2]]

    def interval(self) -> float:
        """The seconds between two starts, or 0 without a rate."""
        return 0 if self.rate is None else self._quota()[1] / self._quota()[0]

    def spec(self, id: str) -> LimitSpec:
        spec = LimitSpec(id=id, concurrency=self.concurrency or int(self.ordered), ordered=self.ordered)
        if self.rate is not None:
            starts, period = self._quota()
            if starts >= 2 and period / starts < SLOW:
                # The lead lets a start make up for a late one before it. The intervals of a period are stretched
                # by as much, so that no period has room for one start more.
                lead = min(period / 20, 0.5)
                spec.lead, period = round(lead * SECOND), period + lead + MARGIN
            spec.interval = ceil(period * SECOND / starts)
        return spec

    def shared(self, others: Iterable["Limit"]) -> "Limit":
        """This limit, as strict as the strictest of those that have its name."""
        same = [self, *(other for other in others if self.name and other.name == self.name)]
        ordered = any(limit.ordered for limit in same)
        concurrency = 1 if ordered else min((limit.concurrency for limit in same if limit.concurrency), default=None)
        return replace(self, concurrency=concurrency, rate=max(same, key=Limit.interval).rate, ordered=ordered)


def as_limits(value: object, name: str) -> tuple[Limit, ...]:
    limits = tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)
    if not all(isinstance(limit, Limit) for limit in limits):
        raise ConfigError(f"{name} must be a Limit or a list of them, not {value!r}")
    if len(limits) > 1 and any(limit.ordered for limit in limits):
        raise ConfigError(f"{name} is a list, which cannot have an ordered limit. Give the task that limit alone.")
    names = [limit.name for limit in limits if limit.name]
    if len(set(names)) < len(names):
        raise ConfigError(f"{name} has two limits with one name. Give each a name of its own.")
    return limits
