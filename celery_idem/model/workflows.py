"""A workflow's run, the calls that it has recorded, and the publications that it waits for."""

from collections.abc import Callable
from typing import Literal

from msgspec import field

from ..errors import OutcomeUnknown
from .interests import Member
from .rows import PENDING, Phase
from .runs import Record, Task
from .specs import Failure, Kind
from .stored import Stored, decoder

MOST_CALLS = 10_000
CALL = "call"  # The tag of the parts that hold a Call. A call that is a job is a member, and tagged with its state.


class Call(Stored):
    """A call that a workflow makes, other than a step. Once it is `done` it never changes."""

    kind: Literal["sleep", "event", "remember", "timeout", "next_run"] = field(default="sleep", name="k")
    name: str = field(default="", name="n")  # Of the event, the function or the task.
    until: int = field(default=0, name="u")
    done: bool = field(default=False, name="d")
    value: str = field(default="", name="v")  # Empty if the time was up.
    error: Failure | None = None
    channel: str = ""
    key: tuple[str, ...] = ()  # For an event: the name of its key, and the awaited value as it is stored.
    scope: str | None = None


class Wait(Stored):
    """What has to happen before a workflow's next pass. An empty one is over."""

    call: str = field(default="", name="c")  # The slot of a sleep or an event; with `member`, that of its timeout.
    member: str = field(default="", name="m")
    until: int = field(default=0, name="u")
    channel: str = ""
    listening: bool = False  # The channel had nothing when the wait began, and has the workflow among its waiters.


class Workflow(Task, tag="workflow"):
    kind = Kind.WORKFLOW

    size: int = 0  # Its recorded calls. Each is a part, whose position is its number in the order of making.
    turn: int = 0  # Grows with each commit of a pass, so that none is applied twice.
    wait: Wait | None = None  # None before its first pass, and after it has ended.
    cursor: int | None = None  # While it calls off its members: the position of the last one that it has seen to.
    interrupted: int | None = None  # Its number of calls when it was revoked. Its passes then raise Cancelled.
    inserted: int | None = None  # The first call that a deploy put ahead of recorded ones.
    abandoned: tuple[tuple[int, int], ...] = ()  # Spans of calls that a rewind has gone back over.

    # What its last pass found, for whoever asks it to go on.
    handled: str = ""  # The slot of the failed step that a rewind would run again.
    handler: int | None = None  # Where the calls begin that it made after that failure, or after being revoked.
    resumable: bool = False  # It failed for a cause that it has not acted on.

    @property
    def has_members(self) -> bool:
        return True

    def why_not_again(self) -> str:
        """Why it may be neither sent again nor retried, if it may not."""
        if self.handler is None or not self.ended or self.succeeded or (self.resumable and self.phase is Phase.FAILED):
            return ""
        back = "runs the failed step again" if self.handled else "goes back to where it was revoked"
        go_on = " retry(rewind=False) goes on from where it stopped." if self.phase is Phase.FAILED else ""
        return (
            f"{self} has acted on {'an error' if self.handled else 'being revoked'}, as with a refund, so going back "
            f"may not be safe. Check what it did: retry(rewind=True) on that job then {back}.{go_on} "
            "After forget() on it, a send starts from the top, and skips the steps that have succeeded."
        )


class Publication(Task, tag="publication"):
    """Adds its arguments to a channel. As a run, it follows its sender's transaction, and shows in the history."""

    kind = Kind.PUBLICATION

    channel: str = ""

    @property
    def has_members(self) -> bool:
        return True


class Channel(Record, tag="channel"):
    """One value of one event's key. Its parts are the publications, who waits, and how far each reader has come."""

    last: int = 0  # The position of the latest publication.


class Published(Stored):
    at: int = 0
    value: str = ""


def is_settled(member: Member) -> bool:
    """The workflow may see how this step has ended. An unknown outcome is for a person to settle."""
    return member.state != PENDING and not (member.error and member.error.is_a(OutcomeUnknown))


load_call: Callable[[str], Call] = decoder(Call)
load_published: Callable[[str], Published] = decoder(Published)
