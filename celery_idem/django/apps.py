"""Registers the app."""

from importlib.resources import files
from typing import Any

from django.apps import AppConfig
from django.core.signals import setting_changed
from django.db import connections
from django.db.models.signals import post_migrate

from . import checks  # noqa: F401


class IdemConfig(AppConfig):
    name = "celery_idem.django"
    label = "celery_idem"
    verbose_name = "Celery jobs"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from ..bridge import scopes  # noqa: F401  (A process may send only by name, and import no task.)

        post_migrate.connect(install_commit, sender=self)
        setting_changed.connect(_follow_setting)


def _follow_setting(setting: str, **_: Any) -> None:
    if setting == "CELERY_IDEM":
        from ..runtime.engine import reload_settings

        reload_settings()


def install_commit(using: str, **_: Any) -> None:
    """Test databases are often made without running any migration."""
    connection = connections[using]
    if connection.vendor == "postgresql" and "celery_idem_jobs" in connection.introspection.table_names():
        with connection.cursor() as cursor:
            for name in ("limit", "commit"):
                cursor.execute("SELECT to_regproc(%s)", [f"celery_idem_{name}_2"])
                if not cursor.fetchone()[0]:
                    cursor.execute(files("celery_idem.django.migrations").joinpath(f"0002_{name}.sql").read_text())
