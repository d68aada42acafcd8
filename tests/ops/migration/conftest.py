"""The fixture `old`: a site whose store and outbox are as the release of format 1 left them."""

from importlib import import_module

import pytest
import redis
from django.db import connections
from django.db.migrations.state import ProjectState

from celery_idem.harness import Harness

from ...support import servers
from . import dumps

OLD_TABLES = [f"celery_idem_{name}" for name in (*dumps.TABLES, "job_format1", "outbox_format1")]


def old_tables(alias):
    return set(OLD_TABLES) & set(connections[alias].introspection.table_names())


def drop_old_tables(alias):
    with connections[alias].cursor() as cursor:
        for table in old_tables(alias):
            cursor.execute(f"DROP TABLE {table}")


def create_old_tables(alias):
    """By the first migration, which is frozen."""
    first = import_module("celery_idem.django.migrations.0001_initial").Migration("0001_initial", "celery_idem")
    with connections[alias].schema_editor() as editor:
        first.apply(ProjectState(), editor)


class Old:
    def __init__(self, site):
        self.site, self.fixture = site, dumps.read(site.store)
        self.redis = redis.Redis.from_url(servers.URLS["redis"], decode_responses=True)

    def load(self):
        """Load the fixture, and set the clock to when it was made."""
        dumps.load_tables(connections[self.site.alias], self.fixture["tables"])
        dumps.load_keys(self.redis, self.site.name, self.fixture["keys"])
        self.set_clock(self.site.engine)

    def set_clock(self, engine):
        engine.clock.ahead += self.fixture["now"] - engine.clock.now()

    def harness(self):
        return Harness(self.site.app, self.site.engine.store, commits=True)


@pytest.fixture
def old(site, monkeypatch):
    # As in a project with one database: the others here may not have been made yet.
    monkeypatch.setattr(type(connections), "__iter__", lambda self: iter([site.alias]))
    site.configure(accept_content=["json", "pickle"], imports=["tests.support.tasks", "tests.ops.migration.tasks"])
    create_old_tables(site.alias)
    old = Old(site)
    yield old
    old.redis.close()
    drop_old_tables(site.alias)
