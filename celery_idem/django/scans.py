"""The SQL store's queries that run all the time, and so must not step over what past jobs have left in an index.

While an old snapshot is open, as under `pg_dump`, PostgreSQL keeps an entry for each state that a row was ever in.
Those lie at the start of an index. So a scan then begins at a *floor*, which lags behind the first live row and
behind the present. Only a commit that was very late leaves a row below it, and a scan from 0 finds that now and then.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from ..errors import StoreBusy
from ..model.keys import digest
from ..model.rows import ACTIVE, NEVER, SECOND, Phase
from ..stores import UNLIMITED, Span, spans_of
from .connections import Statement

JOB, WAKEUPS = "celery_idem_jobs", "celery_idem_wakeups"
LATEST = f"FROM {WAKEUPS} WHERE index_name=%s ORDER BY step DESC LIMIT 1"  # See wakeups.py.
# Only running rows have tokens, so this range of the one index finds them.
LEASED = f"index_name>'{Phase.RUNNING.value}|' AND index_name<'{Phase.RUNNING.value}}}'"
# The condition of PostgreSQL's second index, which has these rows by `due` alone.
TIMED = f"split_part(index_name,'|',1) IN ({','.join(repr(phase.value) for phase in ACTIVE)}) AND due<{NEVER}"
LAG = 2 * SECOND
OLD = 1000  # The age, in transactions, from which a snapshot counts as old.
PAUSE, LONGEST_PAUSE = 0.002, 300  # Seconds between scans from 0: for each transaction of that age, and at most.
REFRESH = 1  # Seconds for which a floor, or the oldest snapshot's age, is used.
SCANS = 10  # The age is not asked for more often than once in this many scans.
_NOW, _ONCE = "(EXTRACT(EPOCH FROM now())*1e6)::bigint", "ON CONFLICT DO NOTHING"
_AGE = """SELECT COALESCE(MAX(age(x)),0) FROM (
    SELECT unnest(ARRAY[backend_xmin,backend_xid]) FROM pg_stat_activity
    WHERE datname IS NULL OR datname=current_database()
    UNION ALL SELECT xmin FROM pg_replication_slots UNION ALL SELECT transaction FROM pg_prepared_xacts) a(x)"""


class Scans:
    """`query` sends statements in one request. `joined` says whether that would be in a caller's transaction."""

    def __init__(self, vendor: str, query: Callable[..., list[Sequence[Any]]], joined: Callable[[], bool]) -> None:
        self._vendor, self._query, self._joined = vendor, query, joined
        self._age, self._age_expires, self._scans = 0, 0.0, SCANS
        self._floors: dict[str, tuple[int, float]] = {}  # Each with the time until which it is used.
        self._listed = -inf  # When `active` last began at 0.
        self._firsts: dict[str, int] = {}  # The latest answer of `active`, which has every index with older rows.
        self._horizon = 0  # The time from which it looks for new ones.

    def _has_old_snapshot(self) -> bool:
        if self._vendor != "postgresql" or self._joined():
            return False
        self._scans += 1
        if self._scans > SCANS and monotonic() > self._age_expires:
            self._scans, self._age_expires = 0, monotonic() + REFRESH
            self._age = self._query((_AGE, ()))[0][0][0]
            if self._age < OLD:
                self._floors = {}
        return self._age >= OLD

    @property
    def _pause(self) -> float:
        return min(PAUSE * self._age, LONGEST_PAUSE)

    def floor(self, index: str = "") -> int:
        """Where to start in an index, or without one among the leases."""
        if not self._has_old_snapshot():
            return 0
        floor, expires = self._floors.get(index, (0, 0))
        if monotonic() >= expires:
            self._floors[index] = floor, monotonic() + REFRESH  # Other threads go on with this one meanwhile.
            with suppress(StoreBusy):
                floor = self._shared_floor(index)
            self._floors[index] = floor, monotonic() + REFRESH
        return floor

    def _shared_floor(self, index: str) -> int:
        """One process at a time raises a floor for all, so that each dead entry is stepped over once.

        It has a row among the wake-ups: `pace` is the floor, `touched` when it was raised, and `seen` when from 0.
        """
        name = digest("floor", index)
        mine = f"WHERE index_name=%s AND step>=(SELECT step {LATEST})"
        columns = f"{WAKEUPS} (index_name,step,sent,seen,touched,pace)"
        turn = f"SET step=step+1,touched={_NOW} {mine} AND ABS({_NOW}-touched)>=%s RETURNING 1"
        _, has_turn, [(floor, since_0)] = self._query(
            (f"INSERT INTO {columns} SELECT %s,0,0,0,0,0 WHERE (SELECT step {LATEST}) IS NULL {_ONCE}", (name, name)),
            (f"UPDATE {WAKEUPS} {turn}", (name, name, round(REFRESH * SECOND))),
            (f"SELECT pace,ABS({_NOW}-seen) {LATEST}", (name,)),
        )
        if has_turn:
            from_0 = since_0 >= self._pause * SECOND
            rows, values = ("index_name=%s", [index]) if index else (f"{TIMED} AND {LEASED}", [])
            first = f"SELECT due FROM {JOB} WHERE {rows} AND due>=%s AND due<{_NOW}-{LAG} ORDER BY due LIMIT 1"
            [[(floor,)]] = self._query((f"SELECT COALESCE(({first}),{_NOW}-{LAG})", (*values, 0 if from_0 else floor)))
            sets = "step=step+1,pace=%s" + f",seen={_NOW}" * from_0
            self._query((f"UPDATE {WAKEUPS} SET {sets} {mine}", (floor, name, name)))
        return int(floor)

    def indexes(self, spans: Sequence[Span], limit: int) -> dict[str, int]:
        found = self._query(*(self._names(span, limit) for span in spans))
        return {index: due for rows in found for index, due in rows if due is not None}

    def _names(self, span: Span, limit: int) -> Statement:
        # One probe for each name: MariaDB plans this by itself, and the others have to be told.
        if self._vendor == "mysql":
            sql = (
                f"SELECT index_name,MIN(due) FROM {JOB} FORCE INDEX ({JOB}_index) WHERE index_name>%s AND index_name<%s"
            )
            return f"{sql} GROUP BY index_name ORDER BY index_name LIMIT %s", (*span, limit)
        after = f"SELECT index_name FROM {JOB} WHERE index_name>{{}} AND index_name<%s ORDER BY index_name LIMIT 1"
        sql = (
            f"WITH RECURSIVE s(name,n) AS (SELECT ({after.format('%s')}),1 UNION ALL "
            f"SELECT ({after.format('s.name')}),n+1 FROM s WHERE s.name IS NOT NULL AND n<%s) "
            f"SELECT name,(SELECT due FROM {JOB} WHERE index_name=s.name ORDER BY due LIMIT 1) FROM s"
        )
        return sql, (*span, span[1], limit)

    def active(self, now: int) -> dict[str, int]:
        """No floor helps in the search for an index's name, so under an old snapshot new ones are found by time."""
        if not self._has_old_snapshot() or monotonic() >= self._listed + self._pause or now < self._horizon:
            self._listed = monotonic()
            firsts = self.indexes(spans_of(ACTIVE), UNLIMITED)
        else:
            recent = f"SELECT index_name,due FROM {JOB} WHERE {TIMED} AND due>=%s AND due<=%s ORDER BY due"
            older = f"SELECT index_name,due FROM {JOB} WHERE index_name=%s AND due>=%s AND due<%s ORDER BY due LIMIT 1"
            found = self._query(
                (f"SELECT index_name,MIN(due) FROM ({recent}) a GROUP BY index_name", (self._horizon, now)),
                *((older, (name, due, self._horizon)) for name, due in self._firsts.items() if due < self._horizon),
            )
            firsts = {index: due for rows in found for index, due in rows}
        self._firsts, self._horizon = firsts, now - LAG
        return firsts
