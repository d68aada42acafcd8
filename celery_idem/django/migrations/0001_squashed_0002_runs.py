"""A database that never had the first migration gets the tables of the second, and none of format 1."""

from importlib import import_module

from django.db import migrations


class Migration(migrations.Migration):
    initial = True

    replaces = [("celery_idem", "0001_initial"), ("celery_idem", "0002_runs")]

    # Without the first, which only makes Django forget the models of format 1.
    operations = import_module("celery_idem.django.migrations.0002_runs").Migration.operations[1:]
