"""Ways to get between a decision and its store, and to check what is in a store afterwards."""

from collections import Counter
from contextlib import contextmanager

import redis
from django.db import connections

from celery_idem.machine import interests
from celery_idem.machine.transaction import Snapshot, Transaction, World
from celery_idem.model.housekeeping import Notice
from celery_idem.model.interests import load_member
from celery_idem.model.records import load
from celery_idem.model.rows import MEMBER_STATES, NEVER, PENDING, Phase
from celery_idem.model.runs import Chain, Group, Run

from . import servers

DAY = 86400


@contextmanager
def intercepted(store, method, wrapper):
    """Have `wrapper(real, *args)` called in place of one of a store's methods."""
    real, outer = getattr(store, method), vars(store).get(method)
    setattr(store, method, lambda *args: wrapper(real, *args))
    try:
        yield
    finally:
        setattr(store, method, outer) if outer else delattr(store, method)


@contextmanager
def rival_at(store, point, rival):
    """Run `rival` before the store's request with this number, from 0. Yields a list that is empty until it has."""
    ran, passed = [], []

    def request(real, *args):
        if not ran and len(passed) == point:
            ran.append(True)
            rival()
        passed.append(True)
        return real(*args)

    with (
        intercepted(store, "commit", request),
        intercepted(store, "read", request),
        intercepted(store, "holders", request),
        intercepted(store, "parts", request),
        intercepted(store, "tagged", request),
    ):
        yield ran


def records(store):
    rows = [row for index in store.indexes() for row in store.page(index, (-1, ""), 2 * NEVER, 100_000)]
    return {row.id: load(row) for row in rows}


def assert_consistent(store):
    """Flows and their members agree, so nothing waits for what will never come."""
    found = records(store)
    tx = Transaction(World(store, None, None, None), 0, Snapshot(), guessing=False)
    untold = {record.run for record in found.values() if isinstance(record, Notice)}
    runs = [record for record in found.values() if isinstance(record, Run)]
    holders = {run.key: run.id for run in runs if run.current}
    assert {row.key: row.id for row in store.holders(list({run.key for run in runs}))} == holders
    for run in runs:
        assert bool(run.token) == (run.phase is Phase.RUNNING), run
        assert run.ended or run.current or found[run.after].next == run.id, run
        parts = [part for state in MEMBER_STATES for part in store.tagged(run.id, state, -2, 100_000)]
        states = Counter(part.tag for part in parts)
        states["SUCCESS"] += getattr(run, "skipped", 0)
        assert run.counts[:4] == tuple(states[state] for state in MEMBER_STATES), run
        for part in parts:
            if part.tag == PENDING:
                member = found[load_member(part.data).awaited]
                assert not member.ended or member.id in untold, (run, member)
                interest = interests.find(tx, member, run.id, part.name)
                assert interest and (interest.state, interest.withdrawn) == (PENDING, False), (run, member)
        if type(run) in (Chain, Group) and run.phase is Phase.PARKED:
            assert run.counts.open or run.due < NEVER, run
        assert not isinstance(run, Chain) or run.counts.open <= 1, run


def stored_values(site, store):
    """How much the server itself holds, apart from the hints: there is one of those for each lane."""
    if site.store == "memory":
        return len(store._rows) + sum(map(len, store._parts.values()))
    if site.store == "redis":
        with redis.Redis.from_url(servers.URLS["redis"]) as client:
            keys = client.scan_iter(f"{{{site.name}}}/*", 5000)
            return sum(not key.startswith(f"{{{site.name}}}/w:".encode()) for key in keys)
    total = 0
    with connections[site.alias].cursor() as cursor:
        for table in ("jobs", "parts", "outbox_entries"):
            cursor.execute(f"SELECT COUNT(*) FROM celery_idem_{table}")
            total += cursor.fetchone()[0]
    return total


def assert_empties(site, local):
    """Once everything has expired and been pruned, nothing is left."""
    for _ in range(12):
        local.advance(400 * DAY)
        assert local.drain() == 0
        if not local.engine.store.indexes():
            break
    assert records(local.engine.store) == {}
    assert stored_values(site, local.engine.store) == 0
