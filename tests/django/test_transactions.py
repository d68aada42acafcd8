"""Sends, direct calls and `atomic` tasks inside Django's transactions."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections, transaction
from django.test import override_settings
from django.test.utils import CaptureQueriesContext

from celery_idem import (
    Batch,
    ConfigError,
    JobNotFound,
    RetryPolicy,
    chain,
    current_job,
    find_jobs,
    group,
    idempotent_task,
)
from celery_idem.harness import Harness
from celery_idem.runtime.engine import Engine

from ..conftest import SQL, migrate
from ..support import ledger, servers
from ..support.crowd import counted
from ..support.tasks import add, broken, callback, echo

ATOMIC = """
from django.db import connection
from celery_idem import idempotent_task

@idempotent_task(atomic=True, name="insert")
def insert(number):
    connection.cursor().execute("INSERT INTO effects VALUES (%s)", [number])
"""


def sql(text, *params, alias=None):
    with connections[alias or Engine.of().settings.database].cursor() as cursor:
        cursor.execute(text, params)
        return [row[0] for row in cursor.fetchall()] if cursor.description else None


def effects():
    return sql("SELECT n FROM effects ORDER BY n")


def outbox():
    return sql("SELECT entry FROM celery_idem_outbox_entries ORDER BY id")


@pytest.fixture
def table(site):
    sql("DROP TABLE IF EXISTS effects", alias=site.alias)
    sql("CREATE TABLE effects (n integer)", alias=site.alias)


@pytest.fixture
def insert(local, site, table):
    @idempotent_task(atomic=True, shared=False, name=f"insert-{site.name}")
    def insert(number, fails=False):
        sql("INSERT INTO effects VALUES (%s)", number)
        echo.delay(number)
        if fails:
            raise ValueError(number)
        return number

    return site.app.tasks[insert.name]


def in_threads(count, work):
    def closing(number):
        try:
            return work(number)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(closing, range(count)))


@idempotent_task
def look():
    ledger.note("look", effects())


@idempotent_task
async def double(number):
    await asyncio.sleep(0)
    return ledger.note("double", number) and 2 * number


def send_everything():
    with Batch("upload", on_success=callback.s()) as batch:
        batch.add(echo.s(n) for n in (1, 2))
    echo.delay_many([(3,), (4,)])
    return echo.delay(5), chain(group(echo.si(6)), echo.si(7)).delay(), batch.job


def test_every_kind_of_send_waits_for_the_commit_and_a_rollback_leaves_no_key(local, site):
    with suppress(KeyError), transaction.atomic(site.alias):
        gone = send_everything()
        raise KeyError
    with transaction.atomic(site.alias):
        for job in gone:
            with pytest.raises(JobNotFound):
                job.ready()
        jobs = send_everything()
        with suppress(KeyError), transaction.atomic(site.alias):
            echo.delay(99)
            raise KeyError
        assert [job.state for job in jobs] == ["PENDING"] * 3
        assert find_jobs().count() == 0
        with pytest.raises(RuntimeError, match="after this transaction commits"):
            jobs[0].get()
        with pytest.raises(RuntimeError, match="inside a transaction"):
            echo(8)
        with pytest.raises(RuntimeError, match="inside a transaction"):
            echo.apply([8])
    local.drain()
    assert sorted(ledger.values("echo")) == [1, 2, 3, 4, 5, 6, 7]
    assert [job.state for job in jobs] == ["SUCCESS"] * 3
    assert len(ledger.read("callback")) == 1
    assert not outbox()


@pytest.mark.stores("postgres")
def test_on_postgresql_each_send_of_a_transaction_takes_one_request_after_the_commit(local, site):
    echo.delay(1)
    with counted(local.engine.store) as trips, CaptureQueriesContext(connections[site.alias]) as queries:
        with transaction.atomic(site.alias):
            jobs = [echo.delay(2), chain(echo.si(3), echo.si(4)).delay()]
            written = len(queries)
        assert (len(trips), [query["sql"] for query in queries[written:]]) == (len(jobs), ["COMMIT"])
    assert not outbox()
    assert local.engine.store._query("SHOW synchronous_commit") == [("on",)]
    local.drain()
    assert [job.result for job in jobs] == [2, 4]


@pytest.mark.stores("postgres")
def test_a_call_that_its_sender_remembers_is_delivered_only_while_its_entry_is_there(local, site):
    with transaction.atomic(site.alias):
        echo.delay("kept")
        savepoint = connections[site.alias].savepoint()  # Django keeps the commit hooks of one that is made by hand.
        echo.delay("rolled back")
        transaction.savepoint_rollback(savepoint, site.alias)
    with transaction.atomic(site.alias):
        transaction.on_commit(local.engine.transactions.deliver_outbox, site.alias)  # A worker comes first.
        job = echo.delay("raced")
    local.drain()
    assert ledger.values("echo") == ["kept", "raced"]
    assert (job.snapshot.counts.duplicates, outbox()) == (0, [])


def test_entries_that_are_relayed_twice_or_cannot_be_read_repeat_and_hold_up_nothing(local, site):
    with transaction.atomic(site.alias):
        send_everything()
        add.apply_async((1, 1), idempotency_key="k")
        add.apply_async((2, 2), idempotency_key="k")
        entries = outbox()
    for _ in range(2):
        for entry in ["2{torn", *entries]:
            sql("INSERT INTO celery_idem_outbox_entries (name,entry) VALUES ('x',%s)", entry)
        while outbox():
            local.engine.transactions.deliver_outbox()
        local.drain()
    assert sorted(ledger.values("echo")) == [1, 2, 3, 4, 5, 6, 7]
    assert (len(ledger.read("callback")), ledger.values("add")) == (1, [[1, 1]])
    assert sorted(type(job.result).__name__ for job in find_jobs(state="FAILURE")) == ["DamagedRecord", "KeyConflict"]


@pytest.mark.stores("redis", "mariadb")
def test_a_connection_without_autocommit_is_a_transaction(local, site):
    transaction.set_autocommit(False, site.alias)
    for number, end in enumerate([transaction.rollback, transaction.commit]):
        echo.delay(number)
        end(site.alias)
    transaction.set_autocommit(True, site.alias)
    local.engine.transactions.deliver_outbox()
    local.drain()
    assert ledger.values("echo") == [1]


@pytest.mark.stores("redis")
def test_a_commit_during_an_outage_of_the_store_raises_nothing_and_loses_nothing(site, tmp_path):
    store = site.conf["idem"]["store"]
    site.configure({"store": f"unix://{tmp_path}/absent"})
    with transaction.atomic(site.alias):
        echo.delay(1)
    assert len(outbox()) == 1
    site.configure({"store": store})
    with Harness(site.app, site.engine.store) as harness:
        harness.engine.transactions.deliver_outbox()
        harness.drain()
    assert (ledger.values("echo"), outbox()) == ([1], [])


@pytest.mark.stores("postgres", "mariadb")
def test_a_transaction_with_sends_holds_up_no_other(local, site):
    def other(_):
        with transaction.atomic(site.alias):
            for number in (1, 2, 3):
                echo.delay(number)

    with transaction.atomic(site.alias):
        echo.delay(1)
        in_threads(1, other)
        assert find_jobs().count() == 3
    assert (local.drain(), outbox()) == (3, [])


@pytest.mark.stores("postgres", "mariadb")
def test_an_atomic_job_commits_on_a_connection_without_autocommit(local, site, insert, monkeypatch):
    job = insert.delay(1)
    connections[site.alias].close()
    with monkeypatch.context() as patch:
        patch.setitem(connections[site.alias].settings_dict, "AUTOCOMMIT", False)
        assert insert(1) == 1
        connections[site.alias].close()
    assert (job.state, effects()) == ("SUCCESS", [1])


class Router:
    """Reads go to a database that has none of the rows, like a replica that lags."""

    def db_for_read(self, model, **hints):
        return "default"

    def allow_migrate(self, db, app_label, **hints):
        return db != "default"


@pytest.mark.stores("redis", "postgres")
def test_a_send_follows_the_database_that_has_the_transaction_whatever_the_router_reads_from(local, site):
    servers.need("postgres")
    migrate("sqlite")
    with override_settings(DATABASE_ROUTERS=[Router()]):
        for number in (0, 1):
            with transaction.atomic("sqlite"):
                assert echo.delay(number).state == "PENDING"
                transaction.set_rollback(not number, "sqlite")
        with transaction.atomic("default"):
            with pytest.raises(ConfigError, match="no outbox"):
                echo.delay(2)
            with transaction.atomic(site.alias):
                echo.delay(3)
        local.drain()
    assert ledger.values("echo") == [1, 3]


def test_async_code_sends_and_awaits_a_direct_call(local):
    async def view():
        return echo.delay(1).state, await double(2), await double(2)

    assert asyncio.run(view()) == ("PENDING", 4, 4)
    assert (local.drain(), ledger.values("double")) == (1, [2])


@pytest.mark.stores("postgres")
def test_a_sync_view_under_asgi_runs_an_async_body_that_queries(local, site):
    @idempotent_task(shared=False, name=f"query-{site.name}", retry=RetryPolicy(attempts=1))
    async def query(number):
        return await asyncio.wait_for(sync_to_async(sql)("SELECT %s", number), 20)

    def view():
        try:
            return query(1), query.apply([2]).result
        finally:
            connections.close_all()

    async def request():
        async with ThreadSensitiveContext():  # As in Django's ASGIHandler.
            return await sync_to_async(view)()

    assert asyncio.run(request()) == ([1], [2])


@pytest.mark.stores("postgres")
def test_a_direct_call_that_fails_leaves_its_caller_connected(local):
    before = sql("SELECT pg_backend_pid()")
    with pytest.raises(ValueError):
        broken("x")
    assert sql("SELECT pg_backend_pid()") == before


@pytest.mark.stores(*SQL)
def test_an_atomic_task_commits_and_rolls_back_with_its_record_and_its_caller(local, site, insert):
    with transaction.atomic(site.alias):
        assert insert(1) == 1
        transaction.set_rollback(True, site.alias)
    assert (effects(), find_jobs().count()) == ([], 0)
    with transaction.atomic(site.alias):
        assert insert(1) == insert(1) == 1
        with pytest.raises(ValueError):
            insert(2, fails=True)
    local.crash(insert)
    job = insert.delay(3)
    local.drain()
    assert (job.get(), effects(), sorted(ledger.values("echo"))) == (3, [1, 3], [1, 3])


@pytest.mark.stores(*SQL)
def test_a_flow_awaits_the_batch_that_an_atomic_step_and_its_atomic_members_fill(local, site):
    @idempotent_task(atomic=True, shared=False, name=f"member-{site.name}")
    def member(number):
        current_job().batch.add(echo.s(number))

    @idempotent_task(atomic=True, shared=False, name=f"opener-{site.name}")
    def opener():
        with Batch() as batch:
            batch.add(member.s(n) for n in (1, 2))

    local.crash(opener)
    chain(opener.si(), echo.si("last")).delay()
    local.drain()
    assert ledger.values("echo") == [1, 2, "last"]


@pytest.mark.stores("postgres", "mariadb")
def test_eight_processes_that_send_and_claim_one_key_in_transactions_make_one_run_and_none_breaks(site, table):
    site.configure({"lease": 30})
    requests = site.python(f"""{ATOMIC}
import multiprocessing, sys
from django.db import transaction

def request(number):
    for key in range(5):
        together.wait(60)
        with transaction.atomic():
            insert.delay(key)
            insert(key)
            connection.cursor().execute("INSERT INTO effects VALUES (-1)")
            transaction.set_rollback(number > 1)

app.conf.idem = {{**app.conf.idem, "database": "default"}}
forking = multiprocessing.get_context("fork")
together = forking.Barrier(8)
processes = [forking.Process(target=request, args=[number]) for number in range(8)]
[process.start() for process in processes]
sys.exit(any([process.join() or process.exitcode for process in processes]))
""")
    assert requests.wait(120) == 0, requests.output()
    while outbox():
        site.engine.transactions.deliver_outbox()
    assert effects() == [-1] * 10 + [0, 1, 2, 3, 4]
    assert [job.state for job in find_jobs()] == ["SUCCESS"] * 5


@pytest.mark.stores("postgres", "mariadb")
def test_a_send_does_not_wait_for_the_transaction_that_has_its_key(local, site, insert):
    with transaction.atomic(site.alias):
        insert(1)
        [job] = in_threads(1, lambda _: insert.delay(1))
        transaction.set_rollback(True, site.alias)
    local.engine.transactions.deliver_outbox()
    local.drain()
    assert (job.get(), effects()) == (1, [1])


def test_a_job_sees_its_senders_rows_and_runs_although_the_sender_dies_at_its_commit(site, table):
    site.configure({"lease": 30}, imports=[__name__])
    site.worker(pool="solo")
    with transaction.atomic(site.alias):
        sql("INSERT INTO effects VALUES (1)")
        job = look.delay()
        assert in_threads(1, lambda _: echo.delay(1).get(30)) == [1]
    job.get(30)
    assert ledger.values("look") == [[1]]
    sender = site.python(f"""
import os
from django.db import transaction
from tests.support import ledger, tasks
with transaction.atomic({site.alias!r}):
    transaction.on_commit(lambda: ledger.write("died") or os.kill(os.getpid(), 9), {site.alias!r})
    tasks.add.delay(1, 2)
""")
    assert sender.wait(60) == -signal.SIGKILL, sender.output()
    [ran] = ledger.until(lambda: ledger.read("add"))
    assert ran.time - ledger.read("died")[0].time < 10


@pytest.mark.stores("postgres", "mariadb")
def test_a_thousand_atomic_jobs_under_repeated_kills_leave_a_thousand_rows(site, table, tmp_path):
    # Five jobs kill their process after their insert, and the test kills whole workers at any point.
    (tmp_path / "atomic_tasks.py").write_text(
        ATOMIC.replace("connection\n", "connections\nfrom tests.support import ledger\nimport os\n").replace(
            "connection.", f"connections[{site.alias!r}]."
        )
        + "    if number % 200 == 50 and not ledger.flag(number):\n"
        + "        ledger.set_flag(number)\n        os.kill(os.getpid(), 9)\n"
    )
    site.configure({"lease": 4}, imports=["atomic_tasks"])
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
    sender = site.python("from atomic_tasks import insert\ninsert.delay_many((n,) for n in range(1000))", env=env)
    for rows in (100, 400):
        worker = site.worker(env=env)
        ledger.until(lambda rows=rows: len(effects()) >= rows, 60, sender.output())
        worker.kill()
    site.worker(env=env)
    ledger.until(lambda: find_jobs(task="insert", state="SUCCESS").count() == 1000, 90)
    assert effects() == list(range(1000))


@pytest.mark.stores(*SQL)
def test_an_atomic_body_that_returns_with_its_transaction_marked_for_rollback_has_failed(local, site, table):
    @idempotent_task(atomic=True, shared=False, name=f"spoil-{site.name}", retry=RetryPolicy(attempts=1))
    def spoil(number):
        sql("INSERT INTO effects VALUES (%s)", number)
        transaction.set_rollback(True, site.alias)  # As the ORM does for an IntegrityError that the body catches.

    job = spoil.delay(1)
    local.drain()
    assert (job.state, type(job.result)) == ("FAILURE", transaction.TransactionManagementError)
    with pytest.raises(transaction.TransactionManagementError):
        spoil(2)
    with transaction.atomic(site.alias):
        with pytest.raises(transaction.TransactionManagementError):
            spoil(3)
        sql("INSERT INTO effects VALUES (4)")
    assert effects() == [4]


@pytest.mark.stores("postgres")
def test_an_atomic_call_in_a_transaction_can_read_its_own_job(local, site):
    @idempotent_task(atomic=True, shared=False, name=f"peek-{site.name}")
    def peek(number):
        return current_job().state

    with transaction.atomic(site.alias):
        assert peek(1) == "STARTED"


@pytest.mark.stores("sqlite")
def test_a_send_in_a_broken_transaction_raises_as_any_query_does(local, site):
    with pytest.raises(transaction.TransactionManagementError), transaction.atomic(site.alias):
        transaction.set_rollback(True, site.alias)
        echo.delay(1)


@pytest.mark.stores("postgres")
def test_an_async_body_does_not_inherit_a_broken_connection(local, site):
    @idempotent_task(shared=False, name=f"query-{site.name}", retry=RetryPolicy(attempts=2, wait=0))
    async def query(number):
        if current_job().attempt == 1:
            await sync_to_async(sql)("SELECT pg_terminate_backend(pg_backend_pid())")
        found = await sync_to_async(sql)("SELECT %s", number)
        await sync_to_async(connections.close_all)()
        return found

    job = query.delay(1)
    local.drain()
    assert job.result == [1]
