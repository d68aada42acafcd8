"""Makes the transaction round a Django test count for nothing. Django's private names are touched here."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def in_test(connection: Any) -> bool:
    return bool(connection.atomic_blocks and connection.atomic_blocks[0]._from_testcase)


def forbidden(connection: Any) -> bool:
    """Whether the running test has left this database out of its `databases`."""
    return type(connection.cursor).__name__ == "_DatabaseFailure"


def in_transaction(connection: Any) -> bool:
    """Whether the application's own code has a transaction open."""
    if connection.in_atomic_block:
        return not (connection.atomic_blocks and connection.atomic_blocks[-1]._from_testcase)
    return connection.connection is not None and not connection.autocommit


class _Ours(partial[None]):
    """Tells the library's commit hooks from the application's, which a test runs when it chooses."""


def on_commit(connection: Any, action: Callable[[], None]) -> None:
    """Like Django's, and in a test it acts when the application's outermost block ends."""
    if in_test(connection) and not isinstance(connection.savepoint_ids, _Savepoints):
        connection.savepoint_ids = _Savepoints(connection.savepoint_ids)
    connection.on_commit(_Ours(action))


class _Savepoints(list[Any]):
    """Django has no hook for the end of an inner block, but each one pops this list, with or without a savepoint."""

    def pop(self, *index: Any) -> Any:
        sid, ending = super().pop(*index), sys._getframe(1).f_locals
        connection = ending["connection"]
        if in_test(connection) and not (in_transaction(connection) or ending["exc_type"] or connection.needs_rollback):
            hooks = connection.run_on_commit
            ours = [hook for _, hook, _ in hooks if isinstance(hook, _Ours)]
            hooks[:] = [entry for entry in hooks if not isinstance(entry[1], _Ours)]
            for hook in ours:
                hook()
        return sid
