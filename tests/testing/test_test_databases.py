"""The store lets go of a test database in time, and patches nothing in Django to learn when."""

import pytest
from django.db import connections, transaction

from celery_idem.errors import StoreBusy
from celery_idem.stores import Wakeups

from .test_users_tests import run, with_auth

TESTS = """
from django.test import TransactionTestCase
from celery_idem import find_jobs
from celery_idem.harness import Harness
from project import charge

class TestWithout(TransactionTestCase):
    def test_send(self):
        charge.delay(1)
        assert find_jobs().count() == 1

class TestWith(TransactionTestCase):
    def test_send(self):
        with Harness(commits=True) as idem:
            charge.delay(2)
            assert idem.drain() == 1

    def test_django_is_as_it_came(self):
        from django.db.backends.base.creation import BaseDatabaseCreation
        assert "celery_idem" not in BaseDatabaseCreation.destroy_test_db.__code__.co_filename

def test_fixture(idem, transactional_db):
    charge.delay(3)
    assert idem.drain() == 1
"""


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("runner", ["pytest", "django test --noinput", "django test --noinput --parallel=2"])
def test_postgresql_can_drop_the_test_database(site, tmp_path, runner):
    settings = f"{with_auth(site)}\nCELERY_IDEM = dict(store='django')"
    code, output = run(tmp_path, *runner.split(), settings=settings, test_it=TESTS)
    assert code == 0 and ("4 passed" in output or "Ran 3 tests" in output), output
    with connections[site.alias].cursor() as cursor:
        cursor.execute("SELECT datname FROM pg_database WHERE datname LIKE %s", [f"{site.name}%"])
        assert cursor.fetchall() == []


@pytest.mark.stores("postgres")
def test_a_wake_up_gives_way_to_the_flush_at_the_end_of_a_test(site):
    with transaction.atomic(site.alias), connections[site.alias].cursor() as cursor:
        cursor.execute("TRUNCATE celery_idem_wakeups")
        with pytest.raises(StoreBusy):
            site.engine.store.wakeups([Wakeups("index", "pause")], 1)
