"""Notices the statements that change a database, through Django's hook for instrumentation."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections

_WRITE = re.compile(
    r"""(?:\s|/\*.*?\*/|--[^\n]*\n)*
    (?:INSERT|UPDATE|DELETE|MERGE|REPLACE|CREATE|ALTER|DROP|TRUNCATE|CALL
      |WITH\b.*\b(?:INSERT\s+INTO|UPDATE\s+\S+\s+SET|DELETE\s+FROM))\b""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


@contextmanager
def watching_writes(check: Callable[[], None]) -> Iterator[None]:
    def watch(execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        if _WRITE.match(str(sql)):
            check()
        return execute(sql, *rest)

    # Not `execute_wrapper()`, which pops the last one: a monitoring tool may add its own when the block connects.
    watched = connections.all()
    for connection in watched:
        connection.execute_wrappers.insert(0, watch)
    try:
        yield
    finally:
        for connection in watched:
            connection.execute_wrappers.remove(watch)
