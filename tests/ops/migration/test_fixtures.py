"""Stores that the release of format 1 wrote are converted, and then go on as they would have under that release."""

from contextlib import closing, nullcontext, suppress

import pytest
from django.db import connections

from celery_idem import ConfigError, DamagedRecord, InProgress, ResultUnavailable, StoreUnavailable, find_jobs, get_job
from celery_idem.ops.migrate.command import migrate
from celery_idem.stores.format1 import Stage

from ...support.faults import assert_consistent, intercepted
from . import dumps, scenes, tasks  # noqa: F401
from .conftest import old_tables
from .play import play_after

pytestmark = pytest.mark.stores("redis", "postgres", "mariadb", "sqlite")


class Killed(BaseException):
    pass


def assert_goes_on_as_before(old):
    with old.harness() as idem:
        old.set_clock(idem.engine)
        found = play_after(idem, old.fixture["ids"], old.fixture["messages"])
        assert_consistent(idem.engine.store)
    for name, expected in old.fixture["expected"].items():
        for ran, before in zip(found[name]["ran"], expected["ran"], strict=False):
            # A job that is not in the store yet has shown its idempotency key to nobody.
            if before[3] is None or name == "Outbox":
                ran[3] = before[3]
    assert found == old.fixture["expected"]


def test_every_job_and_flow_goes_on_with_the_same_bodies_keys_and_results(old):
    old.load()
    migrate(old.site.engine)
    assert_goes_on_as_before(old)
    assert migrate(old.site.engine) == (0, 0)
    assert old_tables(old.site.alias) == set()
    assert list(old.redis.scan_iter(f"{{{old.site.name}}}:*", 5000)) in ([], [f"{{{old.site.name}}}:shelves"])


def test_a_migration_that_is_killed_at_each_write_in_turn_comes_to_the_same(old, monkeypatch):
    def die_at_first(write):
        if write not in reached:
            reached.add(write)
            raise Killed

    def commit(real, change):
        writes, parts = [(w.id, w.index) for w in change.writes], [(p.owner, p.name) for p in change.parts]
        die_at_first(str(writes[:1] + parts[:1]))
        return real(change)

    def statement(real, sql, params, *rest):
        if sql.startswith(("ALTER", "DROP", "INSERT", "DELETE")):
            die_at_first(f"{sql}{params}")
        return real(sql, params, *rest)

    def script(real, source, *args):
        if args[0] in ("fence", "finish", "clear"):
            die_at_first(args[0])
        return real(source, *args)

    old.load()
    monkeypatch.setattr("celery_idem.django.format1.PAGE", 100)
    monkeypatch.setattr("celery_idem.stores.redis.format1.PAGE", 100 + old.redis.dbsize() // 20)
    engine, reached, stages = old.site.engine, set(), set()
    scripts = intercepted(engine.store, "_run", script) if old.site.store == "redis" else nullcontext()
    with intercepted(engine.store, "commit", commit), connections[old.site.alias].execute_wrapper(statement), scripts:
        while True:
            with suppress(Killed):
                migrate(engine)
                break
            stages.add(stage := engine.store.format1().stage())
            with nullcontext() if stage is Stage.DONE else pytest.raises(ConfigError, match="idem migrate"):
                engine.store.verify()
    assert stages == set(Stage) and len(reached) > 15
    assert_goes_on_as_before(old)


def test_the_new_release_refuses_an_unconverted_store_and_names_the_command(old):
    old.load()
    uses = [lambda: tasks.work.delay("a"), lambda: tasks.work("a"), lambda: get_job("a"), lambda: find_jobs().count()]
    for use in uses:
        with pytest.raises(ConfigError, match="celery -A proj idem migrate"):
            use()
    assert old.site.engine.store.indexes() == {}


def test_an_empty_store_needs_no_migration(old):
    with old.harness() as idem:
        job = tasks.work.delay("a")
        idem.drain()
        assert job.result == "a done"
        assert migrate(idem.engine) == (0, 0)
        assert job.result == "a done"
    assert old_tables(old.site.alias) == set()


@pytest.mark.stores("sqlite")
def test_a_key_that_both_releases_have_stored_runs_once(old):
    """An old sender can still write to tables that were empty when the new release began."""
    with old.harness() as idem:
        tasks.ran.clear()
        tasks.work.delay("Waiting/ready")
        idem.drain()
        old.load()
        old.set_clock(idem.engine)
        migrate(idem.engine)
        idem.drain()
        assert get_job(old.fixture["ids"]["Waiting"]["ready"]).successful()
    labels = [label for label, *_ in tasks.ran]
    assert (labels.count("Waiting/ready"), labels.count("Values/waiting")) == (1, 1)


@pytest.mark.stores("redis", "postgres")
def test_of_two_migrations_at_once_the_earlier_stops(old):
    def start_another(stage, done, total):
        if not others:
            others.append(migrate(engine))

    old.load()
    engine, others = old.site.engine, []
    with pytest.raises((InProgress, StoreUnavailable)):
        migrate(engine, start_another)
    assert_goes_on_as_before(old)


@pytest.mark.stores("sqlite")
def test_a_lost_part_fails_only_the_job_that_needs_it(old):
    old.load()
    with connections[old.site.alias].cursor() as cursor:
        cursor.execute("DELETE FROM celery_idem_part WHERE name IN ('args','result','steps47')")
    migrate(old.site.engine)
    with old.harness() as idem:
        old.set_clock(idem.engine)
        idem.advance(2 * tasks.HOUR)
        idem.drain()
        ids = old.fixture["ids"]
        long, waiting = get_job(ids["Chains"]["long"]), get_job(ids["Values"]["waiting"])
        long.retry()
        idem.drain()
        assert (type(long.result), long.status["succeeded"]) == (DamagedRecord, 47)
        assert isinstance(waiting.result, ResultUnavailable) and waiting.failed()
        assert get_job(ids["Chains"]["flying"]).successful()
        with pytest.raises(ResultUnavailable, match="has lost its result"):
            tasks.echo("Values/large", "")


@pytest.mark.stores("postgres", "mariadb")
def test_a_send_whose_transaction_is_still_open_is_not_lost(old, monkeypatch):
    monkeypatch.setattr("celery_idem.django.format1.PATIENCE", 1)
    entry = next(entry for *_, entry in old.fixture["tables"]["outbox"] if "Outbox/job" in entry)
    with closing(connections.create_connection(old.site.alias)) as sender:
        sender.set_autocommit(False)
        sender.cursor().execute("INSERT INTO celery_idem_outbox (name,entry) VALUES ('name',%s)", [entry])
        with pytest.raises(StoreUnavailable, match=r"(?i)lock"):
            migrate(old.site.engine)
        sender.commit()
    assert migrate(old.site.engine) == (0, 1)
    with old.harness() as idem:
        idem.drain()
        assert get_job(old.fixture["ids"]["Outbox"]["job"]).result == "Outbox/job done"


@pytest.mark.stores("redis")
def test_a_worker_names_the_command_for_an_outbox_that_was_left_beside_an_empty_store(old, caplog):
    dumps.load_tables(connections[old.site.alias], old.fixture["tables"])
    with old.harness() as idem:
        idem.drain()
    assert "idem migrate" in caplog.text
    assert migrate(old.site.engine) == (0, len(old.fixture["tables"]["outbox"]))


@pytest.mark.stores("redis")
def test_rows_that_a_torn_log_has_left_on_no_shelf_or_on_two_come_through(old):
    old.load()
    prefix, ids = f"{{{old.site.name}}}:", old.fixture["ids"]
    lost, doubled = ids["Values"]["pickled"], ids["Succeeded"]["week"]
    shelf = prefix + "s:" + old.redis.get(f"{prefix}r:{lost}").split("\n")[1]
    assert old.redis.zadd(shelf, {doubled: 1}) and old.redis.zrem(shelf, lost)
    migrate(old.site.engine)
    assert_goes_on_as_before(old)
