"""The fixtures `site` (for real workers) and `local` (one process, with the test's clock), on each store."""

import json
import os
import shutil
import tempfile
from collections import Counter
from functools import cache

import django
import pytest

from .support import servers

SQL = ("postgres", "mariadb", "sqlite")
NAME = f"idem_test_{os.getpid()}"
FOLDER = tempfile.mkdtemp(prefix="idem-tests-")
sqlite = {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": f"{FOLDER}/store.sqlite3",
    "OPTIONS": {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL;PRAGMA synchronous=1"},
}
databases = {"default": {**sqlite, "NAME": f"{FOLDER}/default.sqlite3"}, "sqlite": sqlite}
databases.update({name: {**servers.database(name), "NAME": NAME} for name in SQL[:2] if servers.is_up(name)})
os.environ.update(IDEM_TEST_DATABASES=json.dumps(databases), DJANGO_SETTINGS_MODULE="tests.support.settings")
django.setup()

from django.core.management import call_command  # noqa: E402
from django.db import connections  # noqa: E402
from django.db.utils import ConnectionHandler  # noqa: E402

from celery_idem.harness import Harness  # noqa: E402

from .support.site import Site  # noqa: E402

created = []


def on_server(alias, sql):
    connection = ConnectionHandler({"default": servers.database(alias)})["default"]
    with connection.cursor() as cursor:
        cursor.execute(sql)
    connection.close()


@cache
def migrate(alias):
    """Each test process has a database of its own on each server."""
    if alias in SQL[:2]:
        on_server(alias, f"CREATE DATABASE {NAME}")
        created.append(alias)
    call_command("migrate", database=alias, verbosity=0, skip_checks=True)


def pytest_unconfigure():
    connections.close_all()
    for alias in created:
        on_server(alias, f"DROP DATABASE {NAME}" + " WITH (FORCE)" * (alias == "postgres"))
    shutil.rmtree(FOLDER, ignore_errors=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Tests of bad input log lone surrogates, which pytest-xdist cannot send between its processes."""
    report = yield
    report.sections = [(name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections]
    return report


def pytest_terminal_summary(terminalreporter):
    """A line for each reason to skip. pytest's own list would have hundreds."""
    for reason, count in Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())).items():
        terminalreporter.line(f"{reason} ({count} tests)", yellow=True)


def pytest_generate_tests(metafunc):
    if "store_name" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("stores")
        default = ("memory", "redis", *SQL) if "local" in metafunc.fixturenames else ("redis", "postgres")
        metafunc.parametrize("store_name", marker.args if marker else default)


@pytest.fixture
def site(store_name, tmp_path, monkeypatch):
    """On Redis and PostgreSQL, unless the test has a `stores` mark."""
    servers.need(store_name)
    beside_redis = "postgres" if store_name == "redis" and servers.is_up("postgres") else "sqlite"
    alias = store_name if store_name in SQL else beside_redis
    migrate(alias)
    with connections[alias].cursor() as cursor:
        for table in ("jobs", "parts", "wakeups", "outbox_entries"):
            cursor.execute(f"DELETE FROM celery_idem_{table}")
    monkeypatch.setenv("IDEM_TEST_FOLDER", str(tmp_path))
    site = Site(store_name, alias, tmp_path)
    yield site
    site.close()
    connections.close_all()


@pytest.fixture
def local(site):
    """Runs jobs in this process with `drain()`, on every store. `local.configure` is as `Site.configure`."""

    class Local(Harness):
        def configure(self, idem=None, **celery):
            self.__exit__()
            site.configure(idem, **celery)
            self._app = site.app
            self.__enter__()

    site.configure({"lease": 30})
    with Local(site.app, None if site.store == "memory" else site.engine.store) as harness:
        yield harness
    harness.engine.store.close()
