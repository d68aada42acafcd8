"""Two processes that deliver the outbox at once."""

from threading import Barrier

import pytest
from django.db import transaction

from celery_idem import PER_CALL, Batch, chain, find_jobs, idempotent_task
from celery_idem.django.transactions import DjangoTransactions

from ..support import ledger
from ..support.tasks import callback
from .test_transactions import in_threads, outbox, sql


@idempotent_task(key=PER_CALL)
def each_call(number):
    ledger.note("each call", number)


@pytest.mark.stores("redis", "postgres", "mariadb")
def test_two_relayers_at_the_same_moment_deliver_each_entry_once(local, site):
    with transaction.atomic(site.alias):
        for number in range(20):
            each_call.delay(number)
        with Batch(on_success=callback.s(), on_failure=callback.s("failed")) as batch:
            for number in range(20, 30):
                batch.add(each_call.si(number))
        chain(each_call.si(30), each_call.si(31)).delay()
        entries = outbox()
        transaction.set_rollback(True, site.alias)
    for entry in entries:  # As a sender leaves them that dies at its commit.
        sql("INSERT INTO celery_idem_outbox_entries (name,entry) VALUES ('x',%s)", entry)
    together = Barrier(2)

    def relay(_):
        relayer = DjangoTransactions(local.engine)
        deliver = relayer._deliver

        def once_both_have_read(*page, **options):
            relayer._deliver = deliver
            together.wait(60)
            deliver(*page, **options)

        relayer._deliver = once_both_have_read
        while relayer.deliver_outbox():
            pass
        relayer.close()

    in_threads(2, relay)
    local.drain()
    assert sorted(ledger.values("each call")) == list(range(32))
    assert (outbox(), batch.job.status["succeeded"], find_jobs(state="FAILURE").count()) == ([], 10, 0)
    assert (len(ledger.read("callback")), ledger.read("failed")) == (1, [])
