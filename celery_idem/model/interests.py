"""The two sides of the tie between a flow and its member: the member's run has an interest, and the flow a copy."""

from collections.abc import Callable

from msgspec import field

from .rows import PENDING
from .specs import Failure, Kind
from .stored import Stored, decoder

UNDO = -1  # The position of an undo, which a chain awaits but does not count among its members.


class Interest(Stored):
    """A flow's wish for a run. It is kept with the run, so that the two change together."""

    flow: str = field(default="", name="f")
    kind: Kind = field(default=Kind.CHAIN, name="k")
    slot: str = field(default="", name="n")  # The flow's part for this member. Without one, it only reads the result.
    position: int = field(default=0, name="p")
    state: str = field(default=PENDING, name="s")  # What the flow was last told.
    undoable: bool = False  # The flow is a chain with an undo for this step.
    withdrawn: bool = False  # The flow has given the run up, but may come back to it.
    since: int = 0  # Its place among the run's parts; 0 while it is kept in the run's row.


class Member(Stored):
    """A flow's own copy of a member's outcome, which outlives the member's run."""

    state: str = field(default=PENDING, name="s")
    run: str = field(default="", name="r")  # Empty if it could not be sent.
    task: str = field(default="", name="t")
    result: str = field(default="", name="v")
    ended: int = field(default=0, name="e")
    key: str = field(default="", name="k")  # Only in a chain, where a step's key can change with the result before it.
    identity: str = ""
    error: Failure | None = None
    batch_wait: str = ""  # The run that stands in for it until the batches that it opened have ended.
    withdrawn: bool = False  # Its chain has gone back over it.
    undo: str = ""  # The run that undoes it.

    @property
    def awaited(self) -> str:
        """The run whose end the flow waits for."""
        return self.batch_wait or self.run


load_interest: Callable[[str], Interest] = decoder(Interest)
load_member: Callable[[str], Member] = decoder(Member)
