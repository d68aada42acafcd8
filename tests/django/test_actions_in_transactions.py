"""`revoke`, `retry`, `resolve`, `forget` and `reschedule` happen only if their transaction commits, and in order."""

import pytest
from celery.exceptions import NotRegistered
from django.db import transaction

from celery_idem import Cancelled, InProgress, KeyConflict, chain, find_jobs, get_job

from ..machine.test_states import begin
from ..support import ledger
from ..support.tasks import broken, echo
from .test_transactions import outbox, sql

ACTIONS = {
    "revoke": (lambda job: job.revoke(), "REVOKED"),
    "retry": (lambda job: job.retry(), "SUCCESS"),
    "resolve": (lambda job: job.resolve("by hand"), "SUCCESS"),
    "reschedule": (lambda job: job.reschedule(countdown=0), "SUCCESS"),
    "revoke by filter": (lambda job: find_jobs(echo).revoke(), "REVOKED"),
}


@pytest.mark.stores("redis", "postgres")
@pytest.mark.parametrize("name", ACTIONS)
def test_an_action_follows_its_transaction(site, local, name):
    (act, state), job = ACTIONS[name], echo.apply_async([1], countdown=1000)
    for rolls_back in (True, False):
        with transaction.atomic(site.alias):
            assert act(job)
            transaction.set_rollback(rolls_back, site.alias)
        local.drain()
        assert job.state == ("PENDING" if rolls_back else state)


@pytest.mark.parametrize("rolls_back", [True, False])
def test_a_job_that_is_forgotten_and_sent_again_is_never_lost(site, local, rolls_back):
    job = echo.apply_async([1], idempotency_key="request")
    with transaction.atomic(site.alias):
        job.forget()
        echo.apply_async([2], idempotency_key="request")
        transaction.set_rollback(rolls_back, site.alias)
    local.drain()
    assert ledger.values("echo") == [1 if rolls_back else 2]


def test_a_job_that_a_transaction_has_sent_can_be_found_moved_cancelled_and_set_again_in_it(site, local):
    with transaction.atomic(site.alias):
        first = echo.apply_async([1], countdown=100)
        assert get_job(echo.si(1)) == first
        assert first.reschedule(countdown=200) and get_job(echo.si(1)).revoke(free=True)
        second = echo.apply_async([1], countdown=300)
    local.advance(290)
    assert (local.drain(), first.state) == (0, "REVOKED")
    local.advance(10)
    assert (local.drain(), second.state) == (1, "SUCCESS")


@pytest.mark.stores("redis", "postgres")
def test_an_action_that_is_delivered_twice_happens_once(site, local):
    job = broken.delay("a")
    local.drain()
    with transaction.atomic(site.alias):
        job.retry()
        [entry] = outbox()
    local.drain()
    sql("INSERT INTO celery_idem_outbox_entries (name,entry) VALUES ('x',%s)", entry)
    local.engine.transactions.deliver_outbox()
    assert (local.drain(), outbox(), len(ledger.read("broken"))) == (0, [], 2)


@pytest.mark.stores("redis", "postgres")
def test_a_refusal_raises_at_the_call_or_becomes_a_failed_job(site, local):
    job = echo.apply_async([1], idempotency_key="request")
    with transaction.atomic(site.alias):
        with pytest.raises(KeyConflict):
            echo.apply_async([2], idempotency_key="request")
        job.forget()
        end = begin(local, job)
        with pytest.raises(InProgress):
            job.resolve()
    [failed] = find_jobs(state="FAILURE")
    assert (type(failed.result), end(), job.state) == (InProgress, True, "SUCCESS")


@pytest.mark.stores("memory")
def test_a_process_that_lacks_a_chains_next_task_can_resolve_its_step(site, local, monkeypatch):
    def unknown_here(*args):
        raise NotRegistered("tests.support.tasks.echo")

    job = chain(broken.si("a"), echo.s()).delay()
    local.drain()
    with monkeypatch.context() as patch, transaction.atomic(site.alias):
        patch.setattr(local.engine, "world", local.engine.world._replace(bind=unknown_here))
        assert get_job(broken.si("a")).resolve("by hand")
    local.run_for(10)
    assert job.get() == "by hand"


@pytest.mark.stores("memory")
def test_a_revocation_by_filter_reaches_a_job_that_falls_due_before_the_commit(site, local):
    job = echo.apply_async([1], countdown=100)
    with transaction.atomic(site.alias):
        assert find_jobs(echo, "PENDING").revoke() == 1
        local.advance(101)
        local.engine.run_due([job.id])
    assert (local.drain(), job.state) == (0, "REVOKED")


@pytest.mark.stores("postgres")
def test_raise_errors_reports_a_send_that_was_refused_after_the_commit(site, local):
    echo.delay(1).revoke()
    with transaction.atomic(site.alias):
        echo.delay(1)
    with pytest.raises(Cancelled, match="free=True"):
        local.drain(raise_errors=True)
    local.drain(raise_errors=True)
