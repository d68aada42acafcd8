"""Eager mode, the fixture `idem` and the system checks, as small projects use them."""

import asyncio
import os
import subprocess
import sys

import pytest
from django.core.management import call_command
from django.db import connections, transaction
from django.db.migrations.executor import MigrationExecutor

from celery_idem import RetryPolicy, chain, idempotent_task

from ..support import ledger, servers
from ..support.site import ROOT
from ..support.tasks import add, broken, echo, flaky


@idempotent_task(retry=RetryPolicy(attempts=5), on_failure=lambda *_: ledger.write("on_failure"))
def hopeless():
    ledger.note("hopeless")
    raise ConnectionError


@idempotent_task
def handler(*received):
    ledger.note("handler")


@idempotent_task
def sender():
    echo.delay("sent")


@pytest.mark.stores("memory", "redis", "postgres")
def test_eager_mode_has_the_outcomes_of_a_worker(local, site):
    async def view():
        return echo.delay("async").result

    local.configure(task_always_eager=True)
    assert hopeless.apply_async(link_error=handler.si()).failed()
    assert [len(ledger.read(what)) for what in ("hopeless", "on_failure", "handler")] == [5, 1, 1]
    assert (flaky.delay("f", 2).result, flaky.delay("f", 2).duplicate) == ("f", True)
    assert chain(add.s(1, 2), add.s(3)).delay().result == 6
    assert asyncio.run(view()) == "async"
    with transaction.atomic(site.alias):
        job = echo.delay(1)
        assert job.state == "PENDING"
    assert job.result == 1
    local.configure(task_eager_propagates=True)
    with pytest.raises(ValueError):
        chain(broken.si("flow")).delay()
    with pytest.raises(ValueError, match="committed"), transaction.atomic(site.alias):
        broken.delay("committed")


@pytest.mark.stores("memory")
def test_apply_runs_waiting_members_too_and_leaves_what_they_send_to_workers(local):
    add.delay(1, 2)
    assert chain(add.s(1, 2), sender.si()).apply().successful()
    assert (ledger.values("echo"), local.drain()) == ([], 1)


def test_no_migration_is_missing():
    call_command("makemigrations", "celery_idem", check=True, dry_run=True, skip_checks=True)


@pytest.mark.stores("postgres")
def test_a_data_migration_can_send_before_the_first_migrate_has_ended(local, site):
    call_command("migrate", "celery_idem", "zero", database=site.alias, verbosity=0, skip_checks=True)
    executor = MigrationExecutor(connections[site.alias])
    executor.migrate(executor.loader.graph.leaf_nodes("celery_idem"))  # Sends no post_migrate.
    job = echo.delay(1)
    assert (local.drain(), job.result) == (1, 1)


TASKS = """
import os
from celery import Celery
from celery_idem import idempotent_task

app = Celery("project", broker="redis+socket:///absent/broker", backend="redis+socket:///absent/results")
if "DJANGO_SETTINGS_MODULE" in os.environ:
    app.config_from_object("django.conf:settings", namespace="CELERY")
else:
    app.conf.idem = {"store": "unix:///absent/store"}
app.set_default()
runs = []

@idempotent_task
def charge(number):
    runs.append(number)
    return number

@app.task
def plain(value):
    runs.append(("plain", value))
    return value
"""
WITHOUT_DJANGO = """
import sys, celery, pytest
from project import app, charge, plain, runs

@pytest.mark.parametrize("again", range(2))
def test_fixture(idem, again):
    runs.clear()
    result = (plain.s(1) | charge.s() | plain.s()).delay()
    together = celery.chord([plain.s(2), charge.s(2)])(plain.s())
    app.send_task("another.service")
    plain.apply_async(["late"], countdown=60)
    assert not runs
    idem.drain()
    assert (result.get(1), together.get(1), len(runs)) == (1, [2, 2], 6)
    idem.advance(61)
    assert (idem.drain(), runs[-1]) == (1, ("plain", "late"))
    assert "django.db" not in sys.modules
"""
WITH_DJANGO = """
import pytest
from django.conf import settings
from django.contrib.auth.models import Group
from django.db import transaction
from django.db.models.signals import post_delete
from django.http import HttpResponse
from django.test import TestCase, TransactionTestCase, override_settings
from django.urls import path
from celery_idem import StoreUnavailable, chain, find_jobs, idempotent_task
from project import charge, runs

ATOMIC = settings.CELERY_IDEM["store"] == "django"

@idempotent_task(atomic=ATOMIC)
def create(name):
    Group.objects.create(name=name)

def view(request, number):
    chain(create.si(str(number)), charge.si(number)).delay()
    transaction.set_rollback(number == 0)
    return HttpResponse()

@transaction.non_atomic_requests
async def async_view(request):
    charge.delay(2)
    return HttpResponse()

urlpatterns = [path("<int:number>", view), path("async", async_view)]

@pytest.fixture(autouse=True)
def no_runs():
    runs.clear()

def story(idem, client):
    for url in ("/0", "/1", "/async"):
        client.get(url)
    if ATOMIC:
        idem.crash(create)
    assert not runs
    idem.drain()
    assert (sorted(runs), Group.objects.get().name) == ([1, 2], "1")

def test_db(idem, client, db):
    story(idem, client)

@pytest.mark.django_db
def test_mark(idem, client):
    story(idem, client)

def test_transactional(idem, client, transactional_db):
    story(idem, client)

def test_a_hook_that_raises_leaves_the_send_to_the_relay(idem, transactional_db):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        charge.delay(1)
    assert (idem.drain(), runs) == (1, [1])

def test_no_database(idem):
    charge.delay(1)
    assert (idem.drain(), runs) == (1, [1])

def test_a_block_without_a_savepoint(idem, db):
    for number in (0, 1):
        try:
            with transaction.atomic(savepoint=not number):
                charge.delay(number)
                1 / number
        except ZeroDivisionError:
            pass
    assert (idem.drain(), runs) == (1, [1])

def test_changed_settings(idem, db, settings):
    job = charge.apply_async([1], countdown=60)
    idem.advance(61)
    settings.CELERY_IDEM = {**settings.CELERY_IDEM, "tasks": {"*": {"queue": "low"}}}
    charge.delay(2)
    assert (find_jobs(queue="low").count(), idem.drain(), job.result) == (1, 2, 1)

def test_changed_settings_without_the_fixture(db):
    assert find_jobs().count() >= 0
    with override_settings(CELERY_IDEM={"store": "unix:///absent"}), pytest.raises(StoreUnavailable):
        find_jobs().count()
    assert find_jobs().count() >= 0

class TestWithFixture(TestCase):
    @pytest.fixture(autouse=True)
    def keep(self, idem):
        self.idem = idem

    def test_story(self):
        story(self.idem, self.client)

@override_settings(CELERY_TASK_ALWAYS_EAGER=True)
class TestEager(TestCase):
    number = 3

    def test_view(self):
        for number in (0, self.number, self.number):
            self.client.get(f"/{number}")
        assert (runs, Group.objects.count()) == ([self.number], 1)

@override_settings(CELERY_TASK_ALWAYS_EAGER=True)
class TestEagerWithCommits(TransactionTestCase):
    number, test_view = 4, TestEager.test_view
"""


def with_auth(site):
    """Settings for a project with Django's own models, on a test database of its own."""
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    if site.store == "postgres":
        database = {**servers.database("postgres"), "TEST": {"NAME": site.name}}
    apps = ["django.contrib.contenttypes", "django.contrib.auth"]
    return f"INSTALLED_APPS += {apps}\nDATABASES = { {'default': database} }"


def run(folder, *command, settings=None, **files):
    env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    if settings:
        env["DJANGO_SETTINGS_MODULE"] = "settings"
        only_sqlite = "DATABASES = {'default': DATABASES['default']}"  # From Django 6.1, checks connect to each one.
        files["settings"] = f"from tests.support.settings import *\nimport project\n{only_sqlite}\n{settings}"
    env["PYTHONPATH"] = os.pathsep.join([str(folder), str(ROOT)])
    for name, text in {"project": TASKS, **files}.items():
        (folder / f"{name}.py").write_text(text)
    done = subprocess.run([sys.executable, "-m", *command], cwd=folder, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_fixture_needs_no_django_and_no_server_and_runs_plain_tasks_too(tmp_path):
    code, output = run(tmp_path, "pytest", "-p", "no:django", test_it=WITHOUT_DJANGO)
    assert code == 0 and "2 passed" in output, output


@pytest.mark.stores("sqlite", "postgres", "redis")
def test_the_fixture_and_eager_mode_work_under_pytest_django(site, tmp_path):
    settings = f"""
{with_auth(site)}
DATABASES["default"]["ATOMIC_REQUESTS"] = True
ROOT_URLCONF = "test_it"
CELERY_IDEM = { {**site.conf["idem"], "database": "default", "lease": 30} }
"""
    code, output = run(tmp_path, "pytest", "--tb=short", settings=settings, test_it=WITH_DJANGO)
    assert code == 0 and "11 passed" in output and "teardown test databases" not in output, output


APART = """
import pytest
from django.db import transaction
from project import charge

@pytest.mark.parametrize("database", [
    pytest.param(None, marks=pytest.mark.django_db(transaction=commits, databases=aliases))
    for commits in (False, True) for aliases in (["default"], ["default", "jobs"])
])
def test_send(idem, database):
    with transaction.atomic():
        job = charge.delay(1)
    assert (idem.drain(), job.result) == (1, 1)
"""


def test_the_fixture_works_in_a_test_that_may_not_use_the_stores_database(tmp_path):
    settings = """
DATABASES = {alias: {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"} for alias in ("default", "jobs")}
CELERY_IDEM = {"store": "django", "database": "jobs"}
"""
    code, output = run(tmp_path, "pytest", "--tb=short", settings=settings, test_it=APART)
    assert code == 0 and "4 passed" in output, output


def test_a_missing_app_is_reported(tmp_path):
    code, output = run(tmp_path, "django", "check", settings='INSTALLED_APPS = []\nCELERY_IDEM = {"store": "django"}')
    assert code and "celery_idem.E001" in output, output


def test_wrong_settings_and_options_are_reported_by_id(tmp_path):
    settings = """
CELERY_IDEM = {"store": "unix:///absent", "database": "other", "tasks": {"project.c*": {}, "typo.*": {}}}
CELERY_IMPORTS = ["more"]
"""
    more = "from celery_idem import idempotent_task as task\n"
    more += "@task(atomic=True)\ndef a(): pass\n@task(ttl='long')\ndef b(): pass"
    _, output = run(tmp_path, "django", "check", settings=settings, more=more)
    assert [output.count(f"celery_idem.{id}") for id in ("E004", "E006", "E007", "W001")] == [1] * 4, output
    _, output = run(tmp_path, "django", "check", settings='CELERY_IDEM = {"store": "django", "leese": 1}')
    assert "celery_idem.E002" in output and "leese" in output, output


@pytest.mark.parametrize(("level", "warns"), [("READ_COMMITTED", False), ("REPEATABLE_READ", True)])
def test_an_isolation_level_that_breaks_atomic_tasks_is_reported(tmp_path, level, warns):
    settings = f"""
from django.db.backends.postgresql.psycopg_any import IsolationLevel
options = dict(isolation_level=IsolationLevel.{level})
DATABASES = dict(default=dict(ENGINE="django.db.backends.postgresql", OPTIONS=options))
CELERY_IDEM = dict(store="django")
CELERY_IMPORTS = ["more"]
"""
    more = "from celery_idem import idempotent_task\n@idempotent_task(atomic=True)\ndef a(): pass"
    code, output = run(tmp_path, "django", "check", settings=settings, more=more)
    assert (code, "celery_idem.W002" in output) == (0, warns), output
