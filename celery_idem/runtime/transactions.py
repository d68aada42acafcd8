"""What the library asks of a framework's database transactions. Without Django there are none."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from ..errors import ConfigError
from ..stores import Store
from ..stores.format1 import OldOutbox

T = TypeVar("T")


class Transactions:
    def open_store(self) -> Store:
        raise ConfigError('The store "django" needs Django')

    def open_test_store(self, commits: bool) -> Store | None:
        """A store in the running test's database: if the test is in a transaction there, or `commits` to it."""
        return None

    def is_open(self) -> bool:
        """Whether the caller is inside a transaction that may yet roll back."""
        return False

    def can_join(self) -> bool:
        """Whether the caller is inside a transaction on the store's own database."""
        return False

    def defer(self, entry: str, awaited: bool) -> Callable[[], bool]:
        """Put an entry into the outbox. Returns a function that tells whether it is still there."""
        raise ConfigError("There is no outbox without Django")

    def flush(self) -> None:
        """Deliver the `awaited` entries that this thread has left in the outbox, or raise."""

    def deliver_outbox(self) -> bool:
        """Deliver some of anyone's entries. Returns whether more are waiting."""
        return False

    def old_outboxes(self) -> list[OldOutbox]:
        """Those of format 1, for `idem migrate`."""
        return []

    def atomic(self, nested: bool = False) -> AbstractContextManager[Store]:
        """Open a transaction, or one `nested` in the caller's, and give the store as seen from inside it."""
        raise ConfigError('atomic=True needs the store "django"')

    def on_write(self, check: Callable[[], None]) -> AbstractContextManager[object]:
        """During the block, call `check` before each statement of this thread that changes a database."""
        return nullcontext()

    def after_commit(self, action: Callable[[], None]) -> None:
        action()

    def tidy(self) -> None:
        """Close this thread's connections that are broken or past their age."""

    def tidy_for_async(self) -> None:
        """The same in the thread that runs the queries of async code, ahead of its next query."""

    def beside_async(self, run: Callable[[], T]) -> T:
        """Make the run of an async body, in another thread if this one has to stay free for the body's queries."""
        return run()

    def close(self) -> None:
        """Drop the idle connections to the outboxes."""
