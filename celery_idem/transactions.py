"""What the library asks of a framework's database transactions. Without Django there are none."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from .errors import ConfigError
from .stores import Store


class Transactions:
    def open_store(self) -> Store:
        raise ConfigError('The store "django" needs Django')

    def is_open(self) -> bool:
        """Whether the caller is inside a transaction that may yet roll back."""
        return False

    def can_join(self) -> bool:
        """Whether the caller is inside a transaction on the store's own database."""
        return False

    def defer(self, entry: str) -> Callable[[], bool]:
        """Put an entry into the outbox. Returns a function that tells whether it is still there."""
        raise ConfigError("There is no outbox without Django")

    def flush(self) -> None:
        """Deliver the entries that this thread has left in the outbox."""

    def relay(self) -> bool:
        """Deliver some of anyone's entries. Returns whether more are waiting."""
        return False

    def atomic(self) -> AbstractContextManager[Store]:
        """Open a transaction, and give the store as seen from inside it."""
        raise ConfigError('atomic=True needs the store "django"')

    def after_commit(self, action: Callable[[], None]) -> None:
        action()

    def tidy(self) -> None:
        """Close this thread's connections that are broken or past their age."""
