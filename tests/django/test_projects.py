"""Whole Django projects, under `manage.py check` and `manage.py test`."""

import pytest

from ..testing.test_users_tests import run, with_auth


def test_an_app_that_ignores_the_setting_and_a_router_that_forbids_the_tables_are_reported(tmp_path):
    store = 'CELERY_IDEM = {"store": "django"}\n'
    unread = "from celery import Celery\napp = Celery('project')"
    code, output = run(tmp_path, "django", "check", settings=store, project=unread)
    assert code and "celery_idem.E003" in output, output
    router = "class Router:\n    def allow_migrate(self, db, label, **hints):\n        return label != 'celery_idem'"
    code, output = run(tmp_path, "django", "check", settings=store + 'DATABASE_ROUTERS = ["no.Router"]', no=router)
    assert code and "celery_idem.E005" in output, output


WITHOUT_PYTEST = """
from django.contrib.auth.models import Group
from django.db import transaction
from django.test import TestCase, TransactionTestCase
from celery_idem import idempotent_task
from celery_idem.harness import Harness
from project import charge, runs

@idempotent_task(atomic=True)
def create(name):
    Group.objects.create(name=name)

class Story:
    def test_story(self):
        runs.clear()
        with Harness(commits=not isinstance(self, TestCase)) as idem:
            assert charge(1) == 1  # The test's own transaction does not count as open.
            for number in (2, 3):
                with transaction.atomic():
                    charge.delay(number)
                    transaction.set_rollback(number == 2)
            idem.crash(create)
            create.delay("once")
            idem.drain()
        assert (runs, Group.objects.get().name) == ([1, 3], "once")

    test_again = test_story

class InATransaction(Story, TestCase): pass
class WithCommits(Story, TransactionTestCase): pass
"""


@pytest.mark.stores("sqlite", "postgres")
def test_the_harness_works_under_djangos_own_runner(site, tmp_path):
    settings = with_auth(site) + '\nCELERY_IDEM = {"store": "django"}'
    code, output = run(tmp_path, "django", "test", "--noinput", settings=settings, test_it=WITHOUT_PYTEST)
    assert code == 0 and "Ran 4 tests" in output, output
