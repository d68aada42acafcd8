"""A store in one process's memory, for users' tests. It is also the seam's shortest description."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ..model.limiters import QUEUED
from ..model.rows import NEVER, ZERO, Row
from . import EVERY, KEEP_DUE, UNLIMITED, Change, Claim, Part, Reply, Span, Store, Wakeups, Write
from .limiting import Limiting, lane_index


class MemoryStore(Store):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._rows: dict[str, Row] = {}
        self._keys: dict[str, Row] = {}
        self._indexes: defaultdict[str, dict[str, Row]] = defaultdict(dict)
        self._parts: defaultdict[str, dict[str, Part]] = defaultdict(dict)
        self._wakeups: dict[str, Wakeups] = {}

    def commit(self, change: Change) -> Reply:
        with self._lock:
            holders = [self._keys[write.key] for write in change.writes if write.key in self._keys]
            if stale := change.conflicts(self._rows, holders):
                return Reply(conflicts=stale)
            limiters = [
                Limiting(each, self._rows.get(each.id), self._named(each.id, each.jobs)) for each in change.limiters
            ]
            if refusing := next((each for each in limiters if not each.take()), None):
                return Reply(conflicts={}, refusal=refusing.change.id)
            for write in change.writes:
                self._write(write, change.version)
            for part in change.parts:
                self._put_part(part)
            for owner in change.drops:
                self._parts.pop(owner, None)
            drained = []
            for id, add in change.counts:
                if row := self._rows.get(id):
                    row = replace(row, counts=row.counts.plus(add))
                    if add.open < 0 and not row.counts.open:
                        row = replace(row, version=change.version, due=row.due % NEVER)
                        drained.append(id)
                    self._put(id, row)
            reply = Reply(drained=drained)
            for limiter in limiters:
                self._give_places(limiter, change.version, reply)
            reply.claimed = self._claim(change.claim, change.version)
            return reply

    def _give_places(self, limiter: Limiting, version: str, reply: Reply) -> None:
        id, now = limiter.change.id, limiter.change.now
        for number, job in enumerate(limiter.give_places(partial(self._tagged, id, QUEUED, -1))):
            if not (row := self._rows.get(job)):
                limiter.drop(job)
            elif index := lane_index(row.index):
                self._put(job, replace(row, version=version, index=index, due=max(row.due, now + number)))
                reply.woken.append((job, index))
        for part in limiter.parts.values():
            self._put_part(part)
        self._put(id, row := limiter.row(version))
        reply.reminders += limiter.reminder(row)

    def _put_part(self, part: Part) -> None:
        self._parts[part.owner][part.name] = part
        if not part.data:
            del self._parts[part.owner][part.name]

    def _put(self, id: str, row: Row | None) -> None:
        if old := self._rows.pop(id, None):
            del self._indexes[old.index][id]
            if self._keys.get(old.key) is old:
                del self._keys[old.key]
        if row:
            self._rows[id] = self._indexes[row.index][id] = row
            if row.key:
                self._keys[row.key] = row

    def _write(self, write: Write, version: str) -> None:
        old = self._rows.get(write.id)
        due = old.due if old and write.due == KEEP_DUE else write.due
        counts = (old.counts if old else ZERO).plus(write.add)
        row = Row(write.id, version, write.index, due, write.token, counts, write.data, write.key, write.started)
        self._put(write.id, row if write.index else None)

    def _claim(self, claim: Claim | None, version: str) -> Row | None:
        if not claim or claim.unless in self._rows or not self._indexes[claim.index]:
            return None
        first = min(self._indexes[claim.index].values(), key=_place)
        row = replace(first, version=version, index=claim.to, due=claim.until, token=claim.token)
        row.started = row.started or claim.now
        self._put(row.id, row)
        return row

    def renew(self, tokens: Sequence[str], until: int) -> None:
        with self._lock:
            for token in tokens:
                for row in self.held(token):
                    self._put(row.id, replace(row, due=max(row.due, until)))

    def wakeups(self, news: Sequence[Wakeups], cap: int) -> list[Wakeups]:
        with self._lock:
            return [self._wakeup(new, cap) for new in news]

    def _wakeup(self, new: Wakeups, cap: int) -> Wakeups:
        known = self._wakeups.setdefault(new.index, Wakeups(new.index, new.unless))
        dues = [] if new.unless in self._rows or not cap else [row.due for row in self._on(new.index)]
        if known.seen < new.seen <= known.sent:
            known.seen, known.touched = new.seen, new.touched
        known.pace = new.pace or known.pace
        if take := new.take if (dues or not cap) and known.coming + new.take <= new.window else 0:
            known.sent, known.touched = known.sent + take, new.touched
        return replace(known, ready=len(dues), oldest=min(dues, default=0), take=take)

    def time(self) -> int:
        return time.time_ns() // 1000

    def _on(self, index: str) -> list[Row]:
        with self._lock:
            return list(self._indexes[index].values())

    def read(self, ids: Sequence[str]) -> dict[str, Row]:
        with self._lock:
            return {id: self._rows[id] for id in ids if id in self._rows}

    def holders(self, keys: Sequence[str]) -> list[Row]:
        with self._lock:
            return [self._keys[key] for key in keys if key in self._keys]

    def held(self, token: str) -> list[Row]:
        with self._lock:
            return [row for row in self._rows.values() if row.token == token]

    def indexes(self, spans: Sequence[Span] = EVERY, limit: int = UNLIMITED) -> dict[str, int]:
        with self._lock:
            names = sorted(name for name, on in self._indexes.items() if on)
            listed = ([name for name in names if after < name < before][:limit] for after, before in spans)
            return {name: min(row.due for row in self._on(name)) for some in listed for name in some}

    def page(self, index: str, start: tuple[int, str], end: int, limit: int) -> list[Row]:
        if end < start[0]:
            rows = [row for row in self._on(index) if _place(row) < start and row.due >= end]
        else:
            rows = [row for row in self._on(index) if _place(row) > start and row.due <= end]
        return sorted(rows, key=_place, reverse=end < start[0])[:limit]

    def count(self, spans: Sequence[tuple[str, int, int]], cap: int | None = None) -> list[int]:
        return [sum(low <= row.due < high for row in self._on(index)) for index, low, high in spans]

    def parts(self, owner: str, names: Sequence[str]) -> dict[str, Part]:
        with self._lock:
            return self._named(owner, names)

    def _named(self, owner: str, names: Sequence[str]) -> dict[str, Part]:
        return {name: self._parts[owner][name] for name in names if name in self._parts[owner]}

    def tagged(self, owner: str, tag: str, after: int, limit: int) -> list[Part]:
        with self._lock:
            return self._tagged(owner, tag, after, limit)

    def _tagged(self, owner: str, tag: str, after: int, limit: int) -> list[Part]:
        parts = [part for part in self._parts[owner].values() if part.tag == tag and part.position > after]
        return sorted(parts, key=lambda part: part.position)[:limit]


def _place(row: Row) -> tuple[int, str]:
    return row.due, row.id
