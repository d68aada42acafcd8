from pathlib import Path
from typing import Any

from django.db import migrations, models

import celery_idem.django.models


def add_function(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute(Path(__file__).with_name("0001_commit.sql").read_text(), None)


def drop_function(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute("DROP FUNCTION IF EXISTS celery_idem_commit_1")


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Hint",
            fields=[
                ("shelf", celery_idem.django.models.ExactField(max_length=640, primary_key=True, serialize=False)),
                ("sent", models.BigIntegerField()),
                ("seen", models.BigIntegerField()),
                ("touched", models.BigIntegerField()),
                ("pace", models.BigIntegerField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", celery_idem.django.models.ExactField(max_length=32, primary_key=True, serialize=False)),
                ("version", celery_idem.django.models.ExactField(max_length=16)),
                ("shelf", celery_idem.django.models.ExactField(max_length=640)),
                ("due", models.BigIntegerField()),
                ("token", celery_idem.django.models.ExactField(max_length=32)),
                ("pending", models.IntegerField()),
                ("succeeded", models.IntegerField()),
                ("failed", models.IntegerField()),
                ("cancelled", models.IntegerField()),
                ("duplicates", models.BigIntegerField()),
                ("data", celery_idem.django.models.DataField()),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "permissions": [("act_on_job", "Can retry, revoke, resolve, forget and pause jobs")],
                "default_permissions": ("view",),
                "indexes": [models.Index(fields=["shelf", "due", "id"], name="celery_idem_job_shelf")],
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
                "default_permissions": (),
                "indexes": [models.Index(fields=["name"], name="celery_idem_outbox_name")],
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
                ("owner", celery_idem.django.models.ExactField(max_length=32)),
                ("name", celery_idem.django.models.ExactField(max_length=32)),
                ("tag", celery_idem.django.models.ExactField(max_length=8)),
                ("place", models.BigIntegerField()),
                ("data", celery_idem.django.models.DataField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["tag", "owner", "place"], name="celery_idem_part_tag")],
            },
        ),
        migrations.RunPython(add_function, drop_function, atomic=False, hints={"model_name": "job"}),
    ]
