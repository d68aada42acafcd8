"""Tells a database that is away or busy from one that refuses a request for what it holds."""

from django.db import Error

from ..errors import IdemError, StoreBusy, StoreRefused, StoreUnavailable

# PostgreSQL's states, MariaDB's and MySQL's numbers, and SQLite's texts.
_BUSY = ("55P03", "40P01", "40001", "#1205", "#1213", "database is locked", "database table is locked")
# A value that does not fit, a limit on size, a check constraint, or a trigger's error. A missing table or permission
# is not here: it stops every request until a person mends it, as an outage does.
_REFUSED = (
    *("22", "23514", "54", "P0001"),
    *(f"#{number}" for number in (1118, 1153, 1264, 1301, 1366, 1406, 1644, 3819, 4025)),
    *("string or blob too big", "CHECK constraint failed"),
)


def translated(error: BaseException, place: str) -> IdemError:
    """Takes an error of the driver's, or Django's wrapping of one."""
    if isinstance(error, Error) and error.__cause__:
        error = error.__cause__
    code = str(getattr(error, "pgcode", None) or getattr(error, "sqlstate", None) or error)
    if error.args and isinstance(error.args[0], int):
        code = f"#{error.args[0]}"
    if code.startswith(_REFUSED):
        # PostgreSQL's further lines quote the statement or the row, and with it the job's arguments.
        return StoreRefused(f"{place} refuses it: {str(error).splitlines()[0]}")
    return (StoreBusy if code.startswith(_BUSY) else StoreUnavailable)(f"{place}: {error}")
