"""What the library asks of a framework's database transactions. Without Django there are none."""

from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from ..errors import ConfigError
from ..model.specs import JobSpec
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

    def defer(self, entry: str, awaited: bool, specs: tuple[JobSpec, ...] = ()) -> Callable[[], bool]:
        """Put an entry into the outbox, with its `specs` if it is one of calls. Returns a test for its being there."""
        raise ConfigError("There is no outbox without Django")

    def deferred(self) -> list[str]:
        """The entries that the caller's open transactions have put into the outbox, in order."""
        return []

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

    def servers_loop(self) -> AbstractEventLoop | None:
        """The event loop that has put a sync view into this thread, if any."""
        return None

    def send_queries_to(self, thread: Executor) -> None:
        """Have this thread run the queries of the calling async code."""

    def as_query(self, work: Callable[[], T]) -> Awaitable[T] | None:
        """Do work in the thread that runs the calling async code's queries, if there is such a thread."""
        return None

    def close(self) -> None:
        """Drop the idle connections to the outboxes."""
