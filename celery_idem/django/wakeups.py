"""The SQL behind `Store.wakeups`.

A row here changes many times a second, and an old snapshot makes PostgreSQL keep every version. So each change raises
`step`, which is part of the key, and a look-up that goes backwards meets the live version first.
"""

from collections.abc import Iterator, Mapping, Sequence

from ..stores import Wakeups
from .connections import Session, Statement
from .scans import JOB, LATEST, WAKEUPS

_READY = (
    f"SELECT due FROM {JOB} WHERE index_name=%s AND due>=%s AND NOT EXISTS (SELECT 1 FROM {JOB} p WHERE p.id=%s) "
    "ORDER BY due LIMIT %s"
)


def exchange(news: Sequence[Wakeups], cap: int, floors: Mapping[str, int], session: Session) -> list[Wakeups]:
    ordered = sorted(news, key=lambda new: new.index)  # So that two senders lock their rows in the same order.
    replies = _request(ordered, cap, floors, session)
    blank = {index for index, reply in replies.items() if not (reply.sent or reply.pace)}
    if unknown := [new for new in ordered if new.index in blank and (new.take or new.pace)]:
        row = f"INTO {WAKEUPS} (index_name,step,sent,seen,touched,pace) VALUES (%s,0,0,0,0,0)"
        sql = f"INSERT IGNORE {row}" if session.wrapper.vendor == "mysql" else f"INSERT {row} ON CONFLICT DO NOTHING"
        session.query([(sql, (new.index,)) for new in unknown])
        replies.update(_request(unknown, cap, floors, session))
    return [replies[new.index] for new in news]


def _request(news: Sequence[Wakeups], cap: int, floors: Mapping[str, int], session: Session) -> dict[str, Wakeups]:
    postgres, ends = session.wrapper.vendor == "postgresql", []
    # The numbers are read back before anyone else takes more. PostgreSQL makes one transaction of a request anyway.
    begin, commit = (session.begin, session.commit) if any(new.take for new in news) and not postgres else ([], [])
    statements: list[Statement] = [*begin]
    for new in news:
        ready = (new.index, floors.get(new.index, 0), new.unless)
        for sets, where, values in _changes(new, ready if cap else None):
            if postgres:  # Not "=", which a version that a rival has just written would fail.
                sets, where = f"{sets},step=step+1", f"{where} AND step>=(SELECT step {LATEST})"
                values = (*values, new.index)
            statements.append((f"UPDATE {WAKEUPS} SET {sets} WHERE index_name=%s AND {where}", (new.index, *values)))
        statements.append(_report(new, ready, cap))
        ends.append(len(statements) - 1)
    results, replies = session.query([*statements, *commit]), {}
    for new, end in zip(news, ends, strict=True):
        reply = replies[new.index] = Wakeups(new.index, new.unless, *(n or 0 for row in results[end].rows for n in row))
        reply.take = new.take and new.take * results[end - 1].changed
    return replies


def _changes(new: Wakeups, ready: tuple[str, int, str] | None) -> Iterator[tuple[str, str, tuple[str | int, ...]]]:
    if new.seen:
        yield f"seen={new.seen:d},touched={new.touched:d}", f"seen<{new.seen:d} AND sent>={new.seen:d}", ()
    if new.pace:
        yield f"pace={new.pace:d}", f"pace<>{new.pace:d}", ()
    if new.take:
        where = f"sent-seen<={new.window - new.take:d}" + f" AND ({_READY}) IS NOT NULL" * bool(ready)
        yield f"sent=sent+{new.take:d},touched={new.touched:d}", where, (*ready, 1) if ready else ()


def _report(new: Wakeups, ready: tuple[str, int, str], cap: int) -> Statement:
    known = f"SELECT sent,seen,touched,pace {LATEST}"
    if not cap:
        return known, (new.index,)
    counted = f"SELECT COUNT(*) AS ready,MIN(due) AS oldest FROM ({_READY}) a"
    both = f"SELECT sent,seen,touched,pace,ready,oldest FROM ({counted}) b LEFT JOIN ({known}) h ON 1=1"
    return both, (*ready, cap, new.index)
