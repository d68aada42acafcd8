"""The Celery app, of the class that FIRMS_APP names, and tasks that say where they ran."""

import os
import pickle
from pathlib import Path

import django
from asgiref.sync import sync_to_async
from django.db import connection
from django_tenants.utils import schema_context
from kombu.utils.imports import symbol_by_name

from celery_idem import PER_CALL, RetryPolicy, current_job, idempotent_task

django.setup()
app = symbol_by_name(os.environ["FIRMS_APP"])("firms")
app.conf.update(pickle.loads(Path(os.environ["IDEM_TEST_CONF"]).read_bytes()), imports=[])
app.set_default()


def schema():
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_schema()")
        return cursor.fetchone()[0]


@app.task
def plain(value):
    return value


@idempotent_task(key=PER_CALL)
def converted(number):
    return schema()


@idempotent_task(atomic=app.conf.idem["store"] == "django")
def invoice(number):
    return schema()


@idempotent_task
async def awaited(number):
    return await sync_to_async(schema)()


@idempotent_task(retry=RetryPolicy(wait=0))
def second_try(number):
    if current_job().attempt == 1:
        raise ConnectionError
    return schema()


@idempotent_task
def parent(number):
    with schema_context("public"):
        switched = invoice(number)
    return invoice(number) if switched == "public" else "did not switch"


@idempotent_task
def careless(name):
    connection.set_schema(name)


@idempotent_task(retry=RetryPolicy(attempts=1))
def once(number):
    return schema()
