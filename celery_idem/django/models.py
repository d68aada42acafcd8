"""The tables. The store reads and writes them in SQL; see stores/__init__.py for what they hold."""

from __future__ import annotations

from typing import Any

from django.db import models
from django.utils.translation import gettext_lazy as _


class ExactField(models.CharField):
    """ASCII text that is compared byte by byte, whatever the database's default collation."""

    def db_type(self, connection: Any) -> str:
        collation = {"mysql": " CHARACTER SET ascii COLLATE ascii_bin", "postgresql": ' COLLATE "C"'}
        # Spelled out, or Django would give each primary key a second index on PostgreSQL, for LIKE.
        return f"character varying({self.max_length}){collation.get(connection.vendor, '')}"


class DataField(models.TextField):
    """Any text, whatever the database's default character set."""

    def db_type(self, connection: Any) -> str:
        return "longtext CHARACTER SET utf8mb4" if connection.vendor == "mysql" else "text"


class Jobs(models.Manager["Job"]):
    def get_queryset(self) -> models.QuerySet[Job]:
        return super().get_queryset().exclude(state="")  # The other rows are the library's own housekeeping.


class Job(models.Model):
    """A row of the store. The fields down to `ended_at` are public, for reading."""

    id = ExactField(primary_key=True, max_length=36)
    task = DataField()
    queue = DataField()
    state = ExactField(max_length=8)
    error = ExactField(max_length=80)
    sent_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    job_key = ExactField(max_length=32, null=True, unique=True)
    version = ExactField(max_length=16)
    index_name = ExactField(max_length=640)
    due = models.BigIntegerField()
    started = models.BigIntegerField()
    token = ExactField(max_length=36)
    pending = models.IntegerField()
    succeeded = models.IntegerField()
    failed = models.IntegerField()
    cancelled = models.IntegerField()
    duplicates = models.BigIntegerField()
    joined = models.BigIntegerField()
    data = DataField()

    objects = Jobs()

    class Meta:
        db_table = "celery_idem_jobs"
        indexes = [models.Index(fields=["index_name", "due", "id"], name="celery_idem_jobs_index")]
        default_permissions = ("view",)
        permissions = [
            ("act_on_job", _("Can retry, revoke, resolve, forget and pause jobs")),
            ("view_job_data", _("Can view the arguments, results and error messages of jobs")),
        ]
        verbose_name = _("job")
        verbose_name_plural = _("jobs")


class Part(models.Model):
    pk = models.CompositePrimaryKey("owner", "name")
    owner = ExactField(max_length=36)
    name = ExactField(max_length=36)
    tag = ExactField(max_length=8)
    place = models.BigIntegerField()
    data = DataField()

    class Meta:
        db_table = "celery_idem_parts"
        # With the tag first, no planner can prefer this index for finding one part by name.
        indexes = [models.Index(fields=["tag", "owner", "place"], name="celery_idem_parts_tag")]
        default_permissions = ()


class Wakeups(models.Model):
    pk = models.CompositePrimaryKey("index_name", "step")
    index_name = ExactField(max_length=640)
    step = models.BigIntegerField()
    sent = models.BigIntegerField()
    seen = models.BigIntegerField()
    touched = models.BigIntegerField()
    pace = models.BigIntegerField()

    class Meta:
        db_table = "celery_idem_wakeups"
        default_permissions = ()


class Outbox(models.Model):
    name = ExactField(max_length=16)
    entry = DataField()

    class Meta:
        db_table = "celery_idem_outbox_entries"
        indexes = [models.Index(fields=["name"], name="celery_idem_outbox_entry_name")]
        default_permissions = ()
