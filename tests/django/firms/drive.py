"""Sets the database up, waits for a worker, and writes into the ledger where each way of sending ran."""

import asyncio
from contextlib import suppress

import celery
from asgiref.sync import async_to_sync
from django.conf import settings
from django.core import checks
from django.core.management import call_command
from django.db import connection, transaction
from django_tenants.utils import schema_context

from celery_idem import BadArguments, Batch, chain, find_jobs, group

from ...support import ledger
from .app import app, awaited, careless, converted, invoice, once, parent, plain, second_try

SCHEMAS = ("north", "public", "south")


def in_transaction(task, number):
    with transaction.atomic():
        return task.delay(number)


def in_batch():
    with Batch("upload") as batch:
        batch.add(invoice.s(7))
    batch.job.get(60)
    return next(batch.job.members())


def called_then_retried():
    with suppress(ConnectionError):
        second_try(1)
    return second_try.delay(1)


def named(how):
    name = connection.schema_name
    with schema_context("north"):
        return how(name)


def after_a_careless_job():
    careless.delay("north").get(60)
    return invoice.delay(12)


WAYS = {
    "converted": lambda: converted.delay(1),
    "converted, in a transaction": lambda: in_transaction(converted, 1),
    "default key": lambda: invoice.delay(1),
    "in a transaction": lambda: in_transaction(invoice, 2),
    "request key": lambda: invoice.apply_async([3], idempotency_key="request"),
    "flow": lambda: chain(group(invoice.si(4)), invoice.s()).delay(),
    "by name": lambda: app.send_task(invoice.name, [5]),
    "canvas": lambda: celery.chain(plain.s(6), invoice.s(), plain.s(), invoice.s(), plain.s()).delay(),
    "chord": lambda: celery.chord([invoice.s(13), plain.s(1)], invoice.si(14)).delay(),
    "batch": in_batch,
    "async": lambda: awaited.delay(1),
    "adelay": lambda: async_to_sync(invoice.adelay)(15),
    "called, then retried": called_then_retried,
    "from a job": lambda: parent.delay(8),
    "scope=": lambda: named(lambda name: invoice.apply_async([9], scope=name)),
    "header": lambda: named(lambda name: invoice.apply_async([10], headers={"_schema_name": name})),
    "after a careless job": after_a_careless_job,
}


async def send_from_async_code():
    try:
        invoice.delay(1)
    except BadArguments as error:
        ledger.write("async", str(error))


def main():
    from .models import Domain, Firm

    with connection.schema_editor() as editor:
        editor.create_model(Firm)
        editor.create_model(Domain)
    call_command("migrate_schemas", "--shared", verbosity=0)
    for name in ("north", "south"):
        Firm(schema_name=name).save(verbosity=0)
    ledger.set_flag("migrated")
    for way, send in WAYS.items():
        sent = []
        for name in SCHEMAS:
            with schema_context(name):
                sent.append(send())
        ledger.write("ran in", [way, [job.get(60) for job in sent]])
    ledger.write("failed", [str(job.result) for job in find_jobs(state="FAILURE")])
    ledger.write("gone", type(once.apply_async([1], scope="gone").get(60, propagate=False)).__name__)
    asyncio.run(send_from_async_code())
    for apps in ([], ["celery_idem.django"]):
        settings.TENANT_APPS += apps
        ledger.write("checks", [found.id for found in checks.run_checks(tags=["celery_idem"])])


if __name__ == "__main__":
    main()
