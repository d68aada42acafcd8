from pathlib import Path
from typing import Any

from django.db import migrations, models

import celery_idem.django.models

FUNCTIONS = ("limit", "commit")
# The default method takes longer to compress a large argument than all the rest of its job takes.
LZ4 = """DO $$ BEGIN
    ALTER TABLE celery_idem_jobs ALTER data SET COMPRESSION lz4;
    ALTER TABLE celery_idem_parts ALTER data SET COMPRESSION lz4;
    ALTER TABLE celery_idem_outbox_entries ALTER entry SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported OR undefined_table THEN END $$"""


def add_function(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        for name in FUNCTIONS:
            editor.execute(Path(__file__).with_name(f"0002_{name}.sql").read_text(), None)
        editor.execute(LZ4, None)


def drop_function(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        for name in FUNCTIONS:
            editor.execute(f"DROP FUNCTION IF EXISTS celery_idem_{name}_2")


class Migration(migrations.Migration):
    dependencies = [("celery_idem", "0001_initial")]

    operations = [
        # The tables of format 1 stay, for a release that is still running and for `idem migrate`.
        migrations.SeparateDatabaseAndState(
            state_operations=[migrations.DeleteModel(name) for name in ("Hint", "Job", "Outbox", "Part")]
        ),
        migrations.CreateModel(
            name="Wakeups",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "index_name", "step", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("index_name", celery_idem.django.models.ExactField(max_length=640)),
                ("step", models.BigIntegerField()),
                ("sent", models.BigIntegerField()),
                ("seen", models.BigIntegerField()),
                ("touched", models.BigIntegerField()),
                ("pace", models.BigIntegerField()),
            ],
            options={"db_table": "celery_idem_wakeups", "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", celery_idem.django.models.ExactField(max_length=36, primary_key=True, serialize=False)),
                ("task", celery_idem.django.models.DataField()),
                ("queue", celery_idem.django.models.DataField()),
                ("state", celery_idem.django.models.ExactField(max_length=8)),
                ("error", celery_idem.django.models.ExactField(max_length=80)),
                ("sent_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("job_key", celery_idem.django.models.ExactField(max_length=32, null=True, unique=True)),
                ("version", celery_idem.django.models.ExactField(max_length=16)),
                ("index_name", celery_idem.django.models.ExactField(max_length=640)),
                ("due", models.BigIntegerField()),
                ("started", models.BigIntegerField()),
                ("token", celery_idem.django.models.ExactField(max_length=36)),
                ("pending", models.IntegerField()),
                ("succeeded", models.IntegerField()),
                ("failed", models.IntegerField()),
                ("cancelled", models.IntegerField()),
                ("duplicates", models.BigIntegerField()),
                ("joined", models.BigIntegerField()),
                ("data", celery_idem.django.models.DataField()),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "db_table": "celery_idem_jobs",
                "permissions": [
                    ("act_on_job", "Can retry, revoke, resolve, forget and pause jobs"),
                    ("view_job_data", "Can view the arguments, results and error messages of jobs"),
                ],
                "default_permissions": ("view",),
                "indexes": [models.Index(fields=["index_name", "due", "id"], name="celery_idem_jobs_index")],
            },
        ),
        migrations.CreateModel(
            name="Outbox",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", celery_idem.django.models.ExactField(max_length=16)),
                ("entry", celery_idem.django.models.DataField()),
            ],
            options={
                "db_table": "celery_idem_outbox_entries",
                "default_permissions": (),
                "indexes": [models.Index(fields=["name"], name="celery_idem_outbox_entry_name")],
            },
        ),
        migrations.CreateModel(
            name="Part",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "owner", "name", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("owner", celery_idem.django.models.ExactField(max_length=36)),
                ("name", celery_idem.django.models.ExactField(max_length=36)),
                ("tag", celery_idem.django.models.ExactField(max_length=8)),
                ("place", models.BigIntegerField()),
                ("data", celery_idem.django.models.DataField()),
            ],
            options={
                "db_table": "celery_idem_parts",
                "default_permissions": (),
                "indexes": [models.Index(fields=["tag", "owner", "place"], name="celery_idem_parts_tag")],
            },
        ),
        migrations.RunPython(add_function, drop_function, atomic=False, hints={"model_name": "job"}),
    ]
