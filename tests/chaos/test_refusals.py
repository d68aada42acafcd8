"""A request that the store will never take ends its own job, and is not waited out as an outage is."""

import json
from contextlib import contextmanager

import pytest
from django.db import connections, transaction

from celery_idem import ResultUnavailable, RetryPolicy, StoreRefused, chain, find_jobs, group, idempotent_task
from celery_idem.bridge.native import adopt_message

from ..conftest import on_server
from ..support import ledger, servers
from ..support.tasks import add, echo
from .services import Redis

SQL = pytest.mark.stores("postgres", "mariadb")


@idempotent_task
def doubled(text, times=2):
    ledger.note("doubled")
    return text * times


@idempotent_task(retry=RetryPolicy(attempts=2))
def complains(*words):
    ledger.note("complains")
    raise ValueError("".join(words))


@contextmanager
def forbidding(site, text):
    """A constraint of the project's own."""
    with connections[site.alias].cursor() as cursor:
        cursor.execute(f"ALTER TABLE celery_idem_jobs ADD CONSTRAINT own CHECK (POSITION('{text}' IN data)=0)")
        try:
            yield
        finally:
            cursor.execute("ALTER TABLE celery_idem_jobs DROP CONSTRAINT own")


@SQL
def test_a_refused_call_is_an_error_for_its_sender_or_else_a_failed_job(site, local):
    with forbidding(site, "poison"):
        with pytest.raises(StoreRefused, match=f"{echo.name} cannot be stored") as caught:
            echo.delay("poison")
        assert "poison" not in str(caught.value)
        with transaction.atomic(site.alias):
            deferred = echo.delay("poison")
            echo.delay_many([("before",), ("poisoned",), ("after",)])
        adopt_message(site.engine, echo.name, ["poison"], {}, {"id": "a plain message"}, "json", False)
        local.drain()
        assert isinstance(deferred.result, StoreRefused)
        assert find_jobs(echo, "FAILURE").count() == 3
    deferred.retry()
    echo.delay("poison")
    local.drain()
    assert sorted(ledger.values("echo")) == ["after", "before", "poison"]


@SQL
def test_a_body_whose_outcome_is_refused_is_recorded_all_the_same(site, local):
    with forbidding(site, "abab"):
        succeeded, failed = doubled.delay("ab"), complains.delay("ab", "ab")
        local.drain()
        local.advance(60)
        local.drain()
    with pytest.raises(ResultUnavailable, match=f"{doubled.name} cannot be stored"):
        succeeded.get()
    assert isinstance(failed.result, ValueError) and "cannot be stored" in str(failed.result)
    assert (succeeded.state, len(ledger.read("doubled")), len(ledger.read("complains"))) == ("SUCCESS", 1, 2)


@SQL
def test_a_flow_whose_next_move_is_refused_fails_and_its_members_keep_their_results(site, local):
    with forbidding(site, "[1234,5678]"):
        flow = chain(group(add.si(1234, 0), add.si(5678, 0)), echo.s()).delay()
        local.drain()
    assert flow.failed() and "refuses it" in str(flow.result)
    assert (add(1234, 0), add(5678, 0), len(ledger.read("add"))) == (1234, 5678, 2)


@pytest.mark.stores("redis")
@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_a_value_that_is_too_long_for_redis_is_refused_by_name(own, site, limit):
    site.configure({"store": own(Redis(f"{limit} 1mb")).url})
    with pytest.raises(StoreRefused, match=echo.name):
        echo.delay("x" * 10**7)
    for _ in range(2):
        with pytest.raises(ResultUnavailable):
            doubled("x", 10**7)
    assert len(ledger.read("doubled")) == 1


@pytest.mark.stores("mariadb")
def test_a_statement_above_max_allowed_packet_is_refused_by_name(site, local):
    echo.delay(1)
    session = site.engine.store._pool._idle[-1]
    assert session.largest >= 2**20
    session.largest = 2**20  # The server is shared, and only its global setting can be changed.
    with pytest.raises(StoreRefused, match=f"{echo.name}.*max_allowed_packet"):
        echo.delay('"' * 300_000)


NARROW = """
from django.core.management import call_command
from django.db import transaction
from celery_idem import RetryPolicy, idempotent_task
from celery_idem.harness import Harness

TEXT = "\\N{EURO SIGN} \\N{SNAKE} \\xe9"

@idempotent_task(retry=RetryPolicy(attempts=1))
def work(text, fail):
    if fail:
        raise ValueError(text)
    return text

call_command("migrate", verbosity=0, skip_checks=True)
with Harness(app, commits=True) as idem:
    with transaction.atomic():
        jobs = [work.apply_async([TEXT, fail], idempotency_key=f"{TEXT}{fail}") for fail in (True, False)]
    idem.drain()
    assert [str(job.result) for job in jobs] == [TEXT, TEXT], [job.result for job in jobs]
"""


@SQL
def test_any_text_is_recorded_on_a_database_with_a_narrow_character_set(site):
    name, database = site.name.replace("-", "_"), servers.database(site.store)
    if site.store == "postgres":
        on_server(site.store, f"CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    else:
        on_server(site.store, f"CREATE DATABASE {name} CHARACTER SET utf8mb3")
        database["OPTIONS"]["charset"] = "utf8mb3"
    try:
        site.configure({"database": "default"})
        process = site.python(NARROW, env={"IDEM_TEST_DATABASES": json.dumps({"default": {**database, "NAME": name}})})
        assert process.wait(60) == 0, process.output()
    finally:
        site.processes[-1].kill()
        on_server(site.store, f"DROP DATABASE {name}")
