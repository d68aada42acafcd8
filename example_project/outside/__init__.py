"""Stand-ins for other companies' services. They have their own database, so no rollback of the shop reaches them."""

import sqlite3
from contextlib import closing

from django.conf import settings

TABLES = """
    PRAGMA synchronous=OFF;
    CREATE TABLE IF NOT EXISTS ledger (id INTEGER PRIMARY KEY, kind, order_id, cents, key UNIQUE, requests DEFAULT 1);
    CREATE TABLE IF NOT EXISTS events (name, order_id, key UNIQUE);
    CREATE TABLE IF NOT EXISTS faults (service, fault);
"""


class Unavailable(Exception):
    """The service gave no usable answer. It may or may not have done what was asked."""


def query(sql, *values):
    with closing(sqlite3.connect(settings.OUTSIDE_DATABASE, timeout=20, isolation_level=None)) as database:
        database.row_factory = sqlite3.Row
        database.executescript(TABLES)
        return database.execute(sql, values).fetchall()


def fail(service, *faults):
    """Make the next requests to "gateway" or "analytics" fail, one for each fault. Their modules list the faults."""
    for fault in faults:
        query("INSERT INTO faults VALUES (?, ?)", service, fault)


def next_fault(service):
    oldest = "SELECT min(rowid) FROM faults WHERE service = ?"
    taken = query(f"DELETE FROM faults WHERE rowid = ({oldest}) RETURNING fault", service)
    return taken[0]["fault"] if taken else None
