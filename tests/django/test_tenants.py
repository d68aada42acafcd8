"""Under django-tenants, each job runs in its sender's schema, and no tenant gets another's result."""

import json
import os

import pytest

from ..conftest import on_server
from ..support import ledger, servers

TENANT_APP, PLAIN_APP = "tenant_schemas_celery.app:CeleryApp", "celery:Celery"


@pytest.fixture
def database(site):
    servers.need("postgres")
    name = f"idem_firms_{os.getpid()}"
    on_server("postgres", f"CREATE DATABASE {name}")
    yield {**servers.database("postgres"), "NAME": name}
    for process in site.processes:
        process.kill()
    on_server("postgres", f"DROP DATABASE {name} WITH (FORCE)")


def check_every_way_of_sending(site, database, app):
    site.configure(
        {"database": "default", "lease": 20},
        result_backend=servers.URLS["redis"],
        result_backend_transport_options={"global_keyprefix": f"{site.name}:"},
    )
    env = {"DJANGO_SETTINGS_MODULE": "tests.django.firms.settings", "FIRMS_DATABASE": json.dumps(database)}
    env["FIRMS_APP"] = app
    driver = site.start("-m", "tests.django.firms.drive", env=env)
    ledger.until(lambda: ledger.flag("migrated") or driver.poll() is not None, 60)
    worker = site.start("-m", "celery", "-A", "tests.django.firms.app", "worker", "-c1", "--without-mingle", env=env)
    assert driver.wait(120) == 0, driver.output()

    ran = dict(ledger.values("ran in"))
    assert {way: schemas for way, schemas in ran.items() if schemas != ["north", "public", "south"]} == {}
    assert ledger.values("failed") == [[]]
    assert ledger.values("gone") == ["DoesNotExist"]
    assert "adelay" in ledger.values("async")[0]
    assert ledger.values("checks") == [[], ["celery_idem.E008"]]
    assert "Signal handler" not in worker.output()


def test_every_job_runs_in_its_schema_with_tenant_schemas_celery(site, database):
    check_every_way_of_sending(site, database, TENANT_APP)


@pytest.mark.stores("postgres")
def test_every_job_runs_in_its_schema_with_celerys_own_app(site, database):
    check_every_way_of_sending(site, database, PLAIN_APP)
