"""The errors that a pass has raised in a workflow's function, and which of them the function has handled."""

import sys
from collections.abc import Iterator

from msgspec.structs import replace

from ..machine.progress import Ending
from ..model.interests import Member
from ..model.rows import FAILURE, REVOKED
from ..model.workflows import Call
from .journal import Journal


def is_open_failure(entry: Member | Call) -> bool:
    """A step that has failed or was revoked, and whose error has not been handled."""
    return isinstance(entry, Member) and entry.state in (FAILURE, REVOKED) and not entry.withdrawn


def is_being_handled(error: BaseException) -> bool:
    """The caller is in an `except` or `finally` block that this error has entered, however deep."""
    current = sys.exc_info()[1]
    while current is not None and current is not error:
        current = current.__context__
    return current is error


class Errors:
    def __init__(self) -> None:
        self.escaped: BaseException | None = None
        self.handler: int | None = None  # The position at which the calls after a Cancelled begin, if there are any.
        self._seen: list[tuple[str, Member | Call]] = []  # Since the function's last call.
        self._slots: list[tuple[BaseException, str]] = []
        self._last_handled = ""

    def raised(self, error: BaseException, slot: str, entry: Member | Call) -> None:
        self._seen.append((slot, entry))
        if isinstance(entry, Member):
            self._slots.append((error, slot))

    def is_of_a_step(self, error: BaseException) -> bool:
        return any(error is raised for raised, _ in self._slots)

    def handle(self, journal: Journal) -> list[tuple[str, Member | Call]]:
        """The function goes on. Returns the errors that this makes final, as they were seen."""
        seen, self._seen = self._seen, []
        for slot, entry in seen:
            if isinstance(entry, Member):
                self._last_handled, journal.entries[slot] = slot, replace(entry, withdrawn=True)
        return seen

    def ending(self, journal: Journal, is_fault: bool) -> Ending:
        """With `is_fault`, it was the library that ended the pass, so the function has acted on nothing new."""
        positions, entries = journal.positions, journal.entries
        steps = [(slot, positions[slot], step) for slot, step in self._seen if isinstance(step, Member)]
        unhandled = [each for each in steps if is_open_failure(entries[each[0]])]
        # A rewind goes to the step whose error has ended the workflow, or else to the last one that was handled.
        causes = list(map(id, _causes(self.escaped)))
        found = (slot for error, slot in self._slots if id(error) in causes and not is_open_failure(entries[slot]))
        slot = next(found, self._last_handled)
        starts = [positions[slot] + 1] if slot else []
        handler = min(starts if self.handler is None else [*starts, self.handler], default=None)
        return Ending(slot, handler, is_fault or bool(unhandled) or len(steps) < len(self._seen), unhandled)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(100):
        if error:
            yield error
            error = error.__cause__ or error.__context__
