"""The rows that are not jobs."""

from msgspec import field

from .keys import digest
from .limiters import LimiterState
from .runs import Record

TURN = digest("turn")  # The id of the one SweepTurn, and the name under which the turns are numbered.


class Limiter(Record, tag="limiter"):
    """Only the store changes one, and its data is not in the format of other records."""

    state: LimiterState = field(default_factory=LimiterState)
    damaged: bool = False


class Pause(Record, tag="pause"):
    """While it exists, no job of its lane's task is claimed."""


class Excuse(Record, tag="excuse"):
    """Until `due`, waiting jobs are no stall: its lane's task was just resumed, or its queue's worker is busy."""


class Alias(Record, tag="alias"):
    """An id that was handed out inside a transaction, for a call that was then merged into another run."""

    run: str = ""


class Notice(Record, tag="notice"):
    """Tells the many flows that wait for one run about its new state, a page at a time."""

    run: str = ""
    told: int = -1  # The place among the interests that it has reached.


class Trash(Record, tag="trash"):
    """The parts of a deleted row, which are too many for one commit."""

    owner: str = ""
    at_most: int = 0


class RevokedId(Record, tag="revoked_id"):
    """The id of a Celery message that was revoked before it became a job."""


class SweepTurn(Record, tag="sweep_turn"):
    """What every sweeper has to know on its turn."""

    grace_until: int = 0  # After an outage, no lease is taken back before this time.
