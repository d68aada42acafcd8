"""The rows that are not jobs."""

from msgspec import field

from .keys import digest
from .runs import Record
from .specs import LimitSpec

TURN = digest("turn")  # The id of the one SweepTurn.


class Limiter(Record, tag="limiter"):
    limit: LimitSpec = field(default_factory=LimitSpec)
    lanes: tuple[str, ...] = ()
    places: dict[str, int] = {}  # For each job that it has let through: when the place lapses, or 0 while it runs.
    next_start: int = 0


class LimiterQueue(Record, tag="limiter_queue"):
    """Its parts are the jobs that a limiter holds back."""

    last_ticket: int = 0


class Pause(Record, tag="pause"):
    """While it exists, no job of its lane's task is claimed."""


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
    """Its `due` is when the sweepers' latest turn began."""

    grace_until: int = 0  # After an outage, no lease is taken back before this time.
