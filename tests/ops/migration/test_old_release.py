"""Real processes of the release of format 1, before and after the migration."""

import json
import signal
import subprocess
from collections import Counter

import pytest
from django.conf import settings
from django.db import connections

from celery_idem import get_job

from ...conftest import on_server
from ...support import ledger
from . import release
from .conftest import old_tables

SEND = "from django.db import transaction\nfrom tests.ops.migration.live_tasks import charge\n"
MIGRATE = ("-m", "celery", "-A", "tests.support.worker_app", "idem", "migrate")
DJANGO_MIGRATE = ("-m", "django", "migrate", "--skip-checks")
DIES_WHILE_COPYING = """
import os
from celery_idem.ops.migrate.command import migrate
from celery_idem.runtime.engine import Engine
migrate(Engine.of(app), lambda stage, *_: stage == "Converting" and os.kill(os.getpid(), 9))
"""


@pytest.fixture(scope="session")
def as_old(tmp_path_factory):
    """The options with which a site starts a process of the old release."""
    folder = release.unpack(tmp_path_factory.mktemp("release"))
    return {"prefix": ("sh", "-c", 'cd "$0" && exec "$@"', str(folder)), "env": {"PYTHONPATH": str(release.ROOT)}}


def ended(process, status=0):
    assert process.wait(60) == status, process.output()
    return process.output()


def test_old_workers_and_senders_that_meet_the_converted_store_lose_nothing(old, as_old):
    site = old.site
    site.configure(imports=["tests.ops.migration.live_tasks"])
    ledger.set_flag("hold running")
    worker = site.worker(queues="celery", concurrency=3, **as_old)
    code = "print(charge.delay('done').get(30) and charge.delay('done').id)\ncharge.delay('running')"
    done = ended(site.python(SEND + code, **as_old)).split()[-1]
    ledger.until(lambda: "running" in ledger.values("charge"))
    assert "Nothing was changed" in ended(site.start(*MIGRATE), 1)

    # The worker stalls, with a body in mid-run, and misses the migration. Messages for it pile up meanwhile.
    worker.signal_all(signal.SIGSTOP)
    code = "charge.delay('waiting')\ncharge.apply_async(['low'], queue='low')\napp.send_task(charge.name, ['plain'])"
    ended(site.python(SEND + code, **as_old))
    ended(site.python(DIES_WHILE_COPYING), -signal.SIGKILL)
    ledger.set_flag("hold running", False)
    worker.signal_all(signal.SIGCONT)
    ledger.until(lambda: all(text in worker.output() for text in ("Waiting for the store", "was cut short")))
    assert "Converted the store" in ended(site.start(*MIGRATE))

    code = f"""
for send in (charge, charge.delay, transaction.atomic({site.alias!r})(charge.delay)):
    for label in ("done", "refused"):
        try:
            send(label)
        except Exception as error:
            print("Raised", type(error).__name__)
"""
    assert ended(site.python(SEND + code, **as_old)).count("Raised StoreUnavailable") == 6
    worker.send_signal(signal.SIGQUIT)
    worker.wait(60)
    assert ledger.values("charge") == ["done", "running"]

    new = site.worker()
    ledger.until(lambda: len(ledger.values("charge")) == 6)
    assert Counter(ledger.values("charge")) == {"done": 1, "running": 2, "waiting": 1, "low": 1, "plain": 1}
    assert len({entry.key for entry in ledger.read("charge") if entry.value == "running"}) == 1
    assert get_job(done).result == "done"
    assert "ERROR" not in new.output()


def test_the_migration_refuses_while_a_direct_call_renews_its_lease(old, as_old):
    ledger.set_flag("hold a")
    caller = old.site.python(SEND + "charge('a')", **as_old)
    ledger.until(lambda: ledger.values("charge"))
    assert "The old release is running a job" in ended(old.site.start(*MIGRATE), 1)
    ledger.set_flag("hold a", False)
    ended(caller)


@pytest.mark.stores("redis")
def test_an_old_sender_is_refused_by_an_empty_store_that_the_new_release_has_used(site, as_old):
    site.engine.verify()
    assert "StoreUnavailable" in ended(site.python(SEND + "charge.delay('a')", **as_old), 1)


@pytest.fixture
def second_database(site):
    """The environment of a project with a database "default" and another, both without tables."""
    own = settings.DATABASES[site.alias]
    name = site.name.replace("-", "_")
    sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(site.folder / "other.sqlite3")}
    if site.alias == "sqlite":
        name = str(site.folder / "default.sqlite3")
    else:
        on_server(site.alias, f"CREATE DATABASE {name}")
    site.configure({"database": "default"}, imports=["tests.ops.migration.live_tasks"])
    yield {"IDEM_TEST_DATABASES": json.dumps({"default": {**own, "NAME": name}, "other": sqlite})}
    for process in site.processes:
        process.kill()
    if site.alias != "sqlite":
        on_server(site.alias, f"DROP DATABASE {name}" + " WITH (FORCE)" * (site.alias == "postgres"))


@pytest.mark.stores("redis", "mariadb")
def test_the_documented_upgrade_keeps_the_outbox_of_every_database(site, as_old, second_database):
    old, new = {**as_old, "env": {**as_old["env"], **second_database}}, {"env": second_database}
    both = "from django.core.management import call_command\nfor alias in ('default', 'other'):\n"
    both += "    call_command('migrate', database=alias, skip_checks=True)"
    ended(site.python(both, **old))
    assert "manage.py migrate" in ended(site.start(*MIGRATE, **new), 1)
    ended(site.python(both, **new))

    # The old release still works. It dies at a commit, before it has delivered what it sent.
    code = """
from django.db import connections
charge("direct")
for alias in ("default", "other"):
    with transaction.atomic(alias):
        print(charge.delay(alias).id)
        connections[alias].run_on_commit.clear()
"""
    ids = ended(site.python(SEND + code, **old)).split()[-2:]
    assert json.loads(ended(site.start(*MIGRATE, "--json", **new))) == {"records": 1, "outbox_entries": 2}
    site.worker(pool="solo", **new)
    code = f"""
from celery_idem import get_job
from tests.support.ledger import until, values
until(lambda: len(values("charge")) == 3)
assert [get_job(id).get(30) for id in {ids}] + [charge("direct")] == ["default", "other", "direct"]
"""
    ended(site.python(SEND + code, **new))
    assert sorted(ledger.values("charge")) == ["default", "direct", "other"]


@pytest.mark.stores("postgres", "mariadb", "sqlite")
def test_a_fresh_install_has_no_tables_of_format_1(site):
    assert old_tables(site.alias) == set()
    assert "celery_idem_jobs" in connections[site.alias].introspection.table_names()


@pytest.mark.stores("postgres")
def test_a_role_that_does_not_own_the_commit_function_can_run_a_migrate_with_nothing_to_apply(site):
    role, own = site.name.replace("-", "_"), settings.DATABASES[site.alias]
    with connections[site.alias].cursor() as cursor:
        cursor.execute(f"CREATE ROLE {role}; GRANT {role} TO CURRENT_USER; GRANT SELECT ON django_migrations TO {role}")
        try:
            databases = {"default": {**own, "OPTIONS": {"assume_role": role}}}
            process = site.start(*DJANGO_MIGRATE, env={"IDEM_TEST_DATABASES": json.dumps(databases)})
            assert "No migrations to apply" in ended(process)
        finally:
            cursor.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_the_first_migration_still_makes_the_function_of_format_1():
    released = subprocess.check_output(
        ["git", "show", f"{release.COMMIT}:celery_idem/django/commit.sql"], cwd=release.ROOT
    )
    assert (release.ROOT / "celery_idem/django/migrations/0001_commit.sql").read_bytes() == released
