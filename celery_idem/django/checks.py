"""System checks. They are registered without the app being installed, so that they can say when it is not."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning, register
from django.db import connections, router

APP = "celery_idem.django"


@register("celery_idem")
def check_settings(**_: Any) -> list[CheckMessage]:
    return list(_problems())


@register("celery_idem", deploy=True)
def check_server(**_: Any) -> list[CheckMessage]:
    """The one check that connects. A build machine may well have no way to the store, so that is no finding."""
    from celery import current_app

    from ..errors import ConfigError, StoreUnavailable
    from ..runtime.engine import Engine

    if current_app.conf.get("idem") is None:
        return []
    try:
        return [Warning(text, id="celery_idem.W003") for text in Engine.of().store.warnings()]
    except (ConfigError, StoreUnavailable):  # The other checks report the first.
        return []


def _problems() -> Iterator[CheckMessage]:
    # This module is imported while settings.py still is.
    from celery import current_app

    from ..conf import Settings
    from ..errors import ConfigError
    from ..runtime.engine import open_redis, scopes_for

    given, installed = current_app.conf.get("idem"), apps.is_installed(APP)
    if given is None and hasattr(settings, "CELERY_IDEM"):
        hint = 'Call app.config_from_object("django.conf:settings", namespace="CELERY"), and import the app at start.'
        yield Error("The Celery app does not read CELERY_IDEM.", hint, id="celery_idem.E003")
        return
    if given is None and not installed:
        return
    if not installed:
        hint = "Add it and migrate. Sends in transactions need its outbox, with either store."
        yield Error(f"{APP!r} is not in INSTALLED_APPS.", hint, id="celery_idem.E001")
    if installed and apps.is_installed("django_tenants") and not _is_only_shared():
        hint = "Workers look for jobs in the public schema only. Each job knows its tenant."
        yield Error(f"{APP!r} must be in SHARED_APPS, and not in TENANT_APPS.", hint, id="celery_idem.E008")
    try:
        parsed = Settings.parse(given)
        if parsed.store != "django":
            open_redis(parsed)
        (scopes := scopes_for(parsed)).verify()
    except ConfigError as error:
        yield Error(str(error), id="celery_idem.E002")
        return
    # A project without a database has no transactions, so beside Redis it needs no outbox.
    if parsed.store == "django" or any(connections[alias].vendor != "unknown" for alias in connections):
        yield from _database(parsed.database)
    yield from _tasks(current_app, parsed, scopes)


def _is_only_shared() -> bool:
    """A copy of the outbox in a tenant's schema would hide the real one, and nobody would deliver from it."""
    from django_tenants.utils import get_public_schema_name, get_tenant_types, has_multi_type_tenants

    if has_multi_type_tenants():
        lists = {name: kind["APPS"] for name, kind in get_tenant_types().items()}
    else:
        lists = {get_public_schema_name(): settings.SHARED_APPS, "": settings.TENANT_APPS}
    homes = {schema for schema, names in lists.items() if any(name.startswith(APP) for name in names)}
    return homes == {get_public_schema_name()}


def _database(alias: str) -> Iterator[CheckMessage]:
    named = f"CELERY_IDEM['database'] is {alias!r}"
    if alias not in connections:
        yield Error(f"{named}, which is not in DATABASES.", id="celery_idem.E004")
    elif connections[alias].vendor not in ("postgresql", "mysql", "sqlite"):
        yield Error(f"{named}, which is not PostgreSQL, MariaDB, MySQL or SQLite.", id="celery_idem.E004")
    elif apps.is_installed(APP):
        models = apps.get_app_config("celery_idem").get_models()
        if not all(router.allow_migrate_model(alias, model) for model in models if model._meta.managed):
            hint = 'Let allow_migrate accept the app label "celery_idem" there.'
            yield Error(f"{named}, where a router forbids its tables.", hint, id="celery_idem.E005")


def _has_snapshots(alias: str) -> bool:
    if alias not in connections or connections[alias].vendor != "postgresql":
        return False
    from django.db.backends.postgresql.psycopg_any import IsolationLevel

    level = connections[alias].settings_dict["OPTIONS"].get("isolation_level")
    return level in (IsolationLevel.REPEATABLE_READ, IsolationLevel.SERIALIZABLE)


def _tasks(app: Any, parsed: Any, scopes: Any) -> Iterator[CheckMessage]:
    from ..compat.internals import autodiscover
    from ..errors import ConfigError
    from ..runtime.calls import TaskConfig, is_idempotent

    autodiscover(app)  # Celery's own way would run all the checks again.
    for module in app.loader.default_modules:
        app.loader.import_task_module(module)
    tasks = {name: task for name, task in app.tasks.items() if is_idempotent(task)}
    for pattern in parsed.tasks:
        if not any(name == pattern or fnmatchcase(name, pattern) for name in tasks):
            hint = "Use the task's full name. Plain Celery tasks are routed by task_routes."
            yield Warning(f"CELERY_IDEM['tasks'][{pattern!r}] matches no idempotent task.", hint, id="celery_idem.W001")
    if parsed.store == "django" and any(task.atomic for task in tasks.values()) and _has_snapshots(parsed.database):
        hint = "Remove isolation_level from its OPTIONS. A body that outlasts a renewal of its lease cannot commit."
        yield Warning(f"atomic=True needs {parsed.database!r} at READ COMMITTED.", hint, id="celery_idem.W002")
    for name, task in tasks.items():
        if task.atomic and parsed.store != "django":
            yield Error("atomic=True needs CELERY_IDEM['store'] = \"django\".", obj=name, id="celery_idem.E006")
            continue
        try:
            TaskConfig(task, parsed, scopes)
        except ConfigError as error:
            yield Error(str(error), id="celery_idem.E007")
