"""Ways to get between a decision and its store, and to check what is in a store afterwards."""

from collections import Counter
from contextlib import contextmanager

import redis
from django.db import connections

from celery_idem.machine.txn import TAGS
from celery_idem.model.record import ENDED, PENDING, Kind, Phase, Record, load_member
from celery_idem.stores import NEVER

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
        intercepted(store, "parts", request),
        intercepted(store, "tagged", request),
    ):
        yield ran


def records(store):
    rows = [row for shelf in store.shelves() for row in store.page(shelf, (-1, ""), 2 * NEVER, 100_000)]
    return {row.id: Record.load(row) for row in rows}


def assert_consistent(store):
    """Flows and their members agree, so nothing waits for what will never come."""
    found = records(store)
    for flow in found.values():
        assert bool(flow.token) == (flow.phase is Phase.RUNNING), flow
        if flow.kind in (Kind.TASK, Kind.GATE, Kind.TRASH):
            continue
        parts = [part for tag in TAGS for part in store.tagged(flow.run, tag, -2, 100_000)]
        tags = Counter(part.tag for part in parts)
        assert flow.counts[:4] == tuple(tags[tag] for tag in TAGS), flow
        for part in parts:
            if part.tag == PENDING:
                member = load_member(part.data)
                job = found[member.tail or member.job]
                assert job.phase not in ENDED, (flow, job)
                assert (flow.run, part.name, PENDING) in [(w.run, w.name, w.state) for w in job.waiters], (flow, job)
        if flow.kind in (Kind.CHAIN, Kind.GROUP) and flow.phase is Phase.PARKED:
            assert flow.counts.open or flow.due < NEVER, flow
        assert flow.kind is not Kind.CHAIN or flow.counts.open <= 1, flow


def stored_values(site, store):
    """How much the server itself holds, apart from the hints: there is one of those for each lane."""
    if site.store == "memory":
        return len(store._rows) + sum(map(len, store._parts.values()))
    if site.store == "redis":
        with redis.Redis.from_url(servers.URLS["redis"]) as client:
            keys = client.scan_iter(f"{{{site.name}}}:*", 5000)
            return sum(not key.startswith(f"{{{site.name}}}:h:".encode()) for key in keys)
    total = 0
    with connections[site.alias].cursor() as cursor:
        for table in ("job", "part", "outbox"):
            cursor.execute(f"SELECT COUNT(*) FROM celery_idem_{table}")
            total += cursor.fetchone()[0]
    return total


def assert_empties(site, local):
    """Once everything has expired and been pruned, nothing is left."""
    for _ in range(12):
        local.advance(400 * DAY)
        assert local.drain() == 0
        if not local.engine.store.shelves():
            break
    assert records(local.engine.store) == {}
    assert stored_values(site, local.engine.store) == 0
