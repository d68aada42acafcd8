"""Registers the app."""

from django.apps import AppConfig

from . import checks  # noqa: F401


class IdemConfig(AppConfig):
    name = "celery_idem.django"
    label = "celery_idem"
    verbose_name = "Celery jobs"
    default_auto_field = "django.db.models.BigAutoField"
