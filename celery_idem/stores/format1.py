"""What `idem migrate` needs of the places where format 1 was kept. Each store reads its own, and converts nothing."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from . import Part

PAGE = 500
UNCONVERTED = (
    "The store holds jobs in format 1, which this release does not read. Stop the old release, and run "
    "`celery -A proj idem migrate` (after `manage.py migrate`, if you use Django)."
)


class Stage(enum.Enum):
    OPEN = "open"  # The old release can use it.
    FENCED = "fenced"  # Neither release can.
    DONE = "done"


class OldRow(NamedTuple):
    id: str
    shelf: str  # What is now called an index.
    due: int
    token: str
    counts: tuple[int, ...]
    data: str


class OldStore(ABC):
    """Every write may be made again. Rows and parts can be read only at the stage FENCED."""

    @abstractmethod
    def stage(self) -> Stage: ...

    @abstractmethod
    def pulse(self, turn: str) -> list[int]:
        """Before the fence: the `due` of the row with this id, or 0, and then that of each row under a lease."""

    @abstractmethod
    def fence(self) -> None:
        """Make every request of the old release fail, without changing anything."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def pages(self) -> Iterator[list[OldRow]]:
        """Every row. One may come again on a later page."""

    @abstractmethod
    def read(self, ids: Sequence[str]) -> list[OldRow]: ...

    @abstractmethod
    def parts(self, owner: str, names: Sequence[str]) -> list[Part]: ...

    @abstractmethod
    def tagged(self, owner: str, tag: str, after: int) -> list[Part]:
        """A page of an owner's parts with this tag and a position above `after`, in order."""

    @abstractmethod
    def finish(self) -> None:
        """Go to the stage DONE, in one write."""

    @abstractmethod
    def clear(self) -> None:
        """Delete what is left of format 1, apart from the fence."""


class OldOutbox(ABC):
    """The outbox of one database."""

    @abstractmethod
    def fence(self) -> None:
        """Wait for the transactions that have written to it, and make all later ones fail."""

    @abstractmethod
    def move(self, convert: Callable[[str], str]) -> int:
        """Move the entries to the new outbox, in order, and delete the old one. Returns how many there were."""
