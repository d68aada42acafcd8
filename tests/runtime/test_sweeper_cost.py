"""What the sweeper and a job cost the server, in Redis's commands or PostgreSQL's buffers, as the store fills up."""

import threading
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import psycopg
import pytest
from django.db import connections
from msgspec.structs import replace

from celery_idem import sleep, workflow
from celery_idem.django import scans
from celery_idem.machine import upkeep
from celery_idem.model.housekeeping import Trash
from celery_idem.model.keys import nonce
from celery_idem.model.rows import SECOND, Index, Lane, Phase
from celery_idem.model.runs import Record
from celery_idem.runtime import sweeper
from celery_idem.runtime.slices import claim
from celery_idem.runtime.sweeper import TICK, Pruner, Sweeper
from celery_idem.runtime.waker import CAP, Poke
from celery_idem.stores import Change, Write

from ..chaos.services import Redis
from ..support.faults import DAY
from ..support.ledger import until
from ..support.tasks import echo, flaky

pytestmark = pytest.mark.stores("redis", "postgres")


@workflow
def sleeper(seconds):
    sleep(seconds)


@pytest.fixture
def spent(site, request):
    """A function that counts all that the server has done so far. It comes before `local`."""
    with ExitStack() as stack:
        if site.store == "redis":
            server = stack.enter_context(Redis())
            site.configure({"store": server.url})
            yield lambda: server.client.info("stats")["total_commands_processed"]
            return
        connection = stack.enter_context(connect(site))
        for table in ("jobs", "wakeups"):
            connection.execute(f"VACUUM FULL celery_idem_{table}")
            connection.execute(f"ALTER TABLE celery_idem_{table} SET (autovacuum_enabled=off)")
            stack.callback(connection.execute, f"ALTER TABLE celery_idem_{table} RESET (autovacuum_enabled)")

        def buffers():
            for session in request.getfixturevalue("local").engine.store._pool._idle:
                report(session.wrapper.connection)
            report(connections[site.alias].cursor())
            report(connection)
            blocks = "heap_blks_hit+heap_blks_read+idx_blks_hit+idx_blks_read"
            return int(connection.execute(f"SELECT SUM({blocks}) FROM pg_statio_user_tables").fetchone()[0])

        yield buffers


def report(connection):
    """A session reports its buffers up to ten seconds late, which would count them for whatever is measured then."""
    connection.execute("SELECT pg_stat_force_next_flush()")
    connection.execute("SELECT 1")


def connect(site):
    options = connections[site.alias].get_connection_params()
    return psycopg.connect(**{**options, "cursor_factory": None}, autocommit=True)


@pytest.fixture
def turn(spent, local, monkeypatch):
    """One turn of a sweeper, with all of its threads' work done in this one."""
    monkeypatch.setattr(sweeper.Chore, "do", lambda self, work: work())
    monkeypatch.setattr(sweeper, "PRUNE_EVERY", 0)
    one = Sweeper(local.engine)
    one._outbox.stop()

    def take():
        local.advance(TICK)
        one.work()

    return take


def cost(spent, work, times=12):
    for _ in range(times):
        work()
    before = spent()
    for _ in range(times):
        work()
    return (spent() - before) / times


def copy_row(store, id, indexes):
    row = store.read([id])[id]
    write = Write("", "", row.index, row.due, "", row.data)
    store.commit(Change(nonce()[:8], [replace(write, id=str(uuid4()), index=index or row.index) for index in indexes]))


def vacuum(site):
    if site.store == "postgres":
        with connect(site) as connection:
            connection.execute("VACUUM ANALYZE celery_idem_jobs")
            report(connection)


def ended_indexes(numbers, keep=DAY):
    return [str(Index(Phase.SUCCEEDED, str(Lane(echo.name, f"tenant-{number}")), keep)) for number in numbers]


def test_idle_cost_does_not_grow_with_the_routings_of_finished_jobs(site, spent, local, turn):
    job, costs = echo.delay(1), []
    local.drain()
    for numbers in (range(500), range(500, 5000)):
        copy_row(local.engine.store, job.id, ended_indexes(numbers))
        vacuum(site)
        costs.append(cost(spent, turn))
    assert costs[1] < 1.5 * costs[0], costs


def test_every_routing_is_pruned_in_its_turn(local, monkeypatch):
    monkeypatch.setattr(sweeper, "PRUNE_EVERY", 0)
    job, store, pruner = echo.delay(1), local.engine.store, Pruner(local.engine)
    local.drain()
    kept = ended_indexes(range(45), 10 * DAY)
    copy_row(store, job.id, [*kept, *ended_indexes(range(45), 2 * DAY)])
    job.forget()
    local.advance(3 * DAY)
    until(lambda: pruner.step() or set(store.indexes()) == set(kept))


def test_sleeping_workflows_cost_an_idle_worker_nothing(site, spent, local, turn):
    flow, costs = sleeper.delay(DAY), []
    local.drain()
    for count in (500, 5000):
        copy_row(local.engine.store, flow.id, [""] * count)
        vacuum(site)
        costs.append(cost(spent, turn))
    assert costs[1] < 1.5 * costs[0], costs


@contextmanager
def old_snapshot(site):
    """Yields a function that leaves in the store what that many jobs would, under a snapshot that stays open."""

    def pass_jobs(count, lane):
        ago = f"(EXTRACT(EPOCH FROM now())*1e6)::bigint-{100 * SECOND}"
        columns = "id,index_name,due,version,token,data,task,queue,state,error,started"
        counts = "pending,succeeded,failed,cancelled,duplicates,joined"
        ready, running, ended = (str(Index(Phase(name), lane, DAY * (name == "succeeded"))) for name in names)
        connection.execute(
            f"INSERT INTO celery_idem_jobs ({columns},{counts}) SELECT gen_random_uuid(),%s,{ago}+n,'past','',"
            "repeat('x',200),'','','','',0,0,0,0,0,0,0 FROM generate_series(1,%s) n",
            (ready, count),
        )
        for old, new in ((ready, running), (running, ended)):
            connection.execute("UPDATE celery_idem_jobs SET index_name=%s WHERE index_name=%s", (new, old))
        connection.execute(f"DO $$BEGIN FOR n IN 1..{count} LOOP PERFORM txid_current(); COMMIT; END LOOP; END$$")
        for _ in range(count // 50):
            connection.execute(
                "UPDATE celery_idem_wakeups SET step=step+1 WHERE (index_name,step) IN "
                "(SELECT index_name,MAX(step) FROM celery_idem_wakeups GROUP BY 1)"
            )
        report(connection)

    names = "ready", "running", "succeeded"
    with connect(site) as holder, connect(site) as connection:
        holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        connection.execute("SET synchronous_commit=off")
        yield pass_jobs


@pytest.mark.stores("postgres")
def test_an_open_snapshot_at_most_doubles_the_cost_of_a_job_and_of_idling(site, spent, local, turn, monkeypatch):
    monkeypatch.setattr(scans, "REFRESH", 0)
    engine, lane, costs = local.engine, local.engine.configs[echo.name].lane((), {}, {}), []
    monkeypatch.setattr(engine.waker.publisher, "publish", lambda *args: None)

    def one_job():
        echo.delay(nonce())
        engine.waker._wake({lane: Poke(0, CAP, fresh=True)})
        engine.store._last_claimed.clear()  # As after a quarter of a second.
        engine.store.renew([nonce()], engine.leases.until())
        assert [local._run_next(lane), local._run_next(lane)] == [True, False]

    with old_snapshot(site) as pass_jobs:
        monkeypatch.setattr(scans, "PAUSE", 1)
        for count in (8000, 32_000):
            pass_jobs(count, lane)
            costs.append((cost(spent, turn), cost(spent, one_job)))
    assert all(late < 2 * early for early, late in zip(*costs, strict=True)), costs


@pytest.mark.stores("postgres")
def test_under_an_open_snapshot_jobs_are_found_also_after_a_pause_or_a_late_commit(site, local, turn, monkeypatch):
    monkeypatch.setattr(scans, "REFRESH", 0)
    monkeypatch.setattr(scans, "PAUSE", 1)
    engine, lane, woken = local.engine, local.engine.configs[echo.name].lane((), {}, {}), []
    monkeypatch.setattr(engine.waker, "poke", lambda lane, after=0: after and woken.append(lane))

    def settle():
        woken.clear()
        for _ in range(scans.SCANS + 2):
            turn()

    with old_snapshot(site) as pass_jobs:
        pass_jobs(1500, lane)
        settle()
        echo.pause()
        job = echo.apply_async([1], countdown=1)
        settle()
        assert (woken[-1], local._run_next(lane)) == (lane, False)
        echo.resume()
        assert (local._run_next(lane), job.result, local._run_next(lane)) == (True, 1, False)

        late = engine.store.read([echo.delay(2).id]).popitem()[1]
        engine.store.commit(
            Change(
                "late", [Write(late.id, late.version, late.index, late.due - DAY * SECOND, "", late.data, key=late.key)]
            )
        )
        settle()
        assert (woken, local._run_next(lane)) == ([], False)
        monkeypatch.setattr(scans, "PAUSE", 0)
        turn()
        assert (woken, local._run_next(lane)) == ([lane], True)


def test_no_housekeeping_holds_up_a_countdown_a_retry_or_a_lapsed_lease(local, monkeypatch):
    engine, stuck, released = local.engine, set(), threading.Event()
    echo.delay("pruned")
    sleeper.delay(3 * DAY)
    local.drain()
    engine.transact(lambda tx: tx.create_own(Trash, nonce()), follow=False)
    local.advance(400 * DAY)
    retry, lapsed = flaky.delay("retry", 1), echo.delay("lapsed")
    local._run_next(engine.read(retry.id).lane)
    engine.transact(lambda tx: claim(tx, engine.read(lapsed.id).lane, nonce()))
    jobs = [retry.id, lapsed.id, echo.apply_async(["countdown"], countdown=5).id]

    def run_due(tx, id, *args, real=upkeep.run_due, **kwargs):
        if id not in jobs:
            stuck.add(tx.peek(id, Record).phase)
            released.wait(60)
        real(tx, id, *args, **kwargs)

    monkeypatch.setattr(upkeep, "run_due", run_due)
    one = Sweeper(engine)
    try:
        one.work()
        until(lambda: len(stuck) == 3, 10, stuck)
        for _ in range(20):
            local.advance(2)
            one.work()
        assert [engine.read(id).phase for id in jobs] == [Phase.READY] * 3
        assert stuck == {Phase.SUCCEEDED, Phase.PARKED, Phase.UPKEEP}
    finally:
        one.stop()
        released.set()
        for thread in threading.enumerate():
            if thread.name == "Chore":
                thread.join(30)
