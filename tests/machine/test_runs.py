"""A `Job` is a handle on one run, which keeps its own record."""

from datetime import datetime, timedelta, timezone
from uuid import UUID

import pytest
from django.db import transaction
from msgspec import json

from celery_idem import (
    Batch,
    FlowError,
    JobNotFound,
    RetryPolicy,
    Superseded,
    chain,
    current_job,
    get_job,
    idempotent_task,
    step,
)
from celery_idem.django import models
from celery_idem.stores import Change, Write

from ..support import ledger
from ..support.faults import DAY, assert_empties
from ..support.ledger import set_flag
from ..support.shop import charge, effects, mail, paid, refund, ship
from ..support.tasks import broken, echo
from .test_states import begin

local_stores = pytest.mark.stores("memory", "redis", "postgres")


@idempotent_task(ttl=0)
def count(name):
    ledger.note("count")
    return len(ledger.read("count"))


@idempotent_task
def sends(name):
    ledger.write("started", current_job().started_at.timestamp())
    return echo.delay(name).id


@idempotent_task(retry=RetryPolicy(attempts=1))
def upload(name):
    ledger.note("upload")
    with Batch(name or None) as batch:
        batch.add(echo.si(1))
        ledger.write("batch", batch.job.id)
        if not ledger.flag("mended"):
            raise OSError


def test_a_later_run_leaves_the_earlier_one_its_result_for_keep_history(site, local):
    first = count.delay("a")
    local.drain()
    second = count.delay("a")
    assert (first.result, second.state, str(UUID(second.id))) == (1, "PENDING", second.id)
    local.advance(DAY - 60)
    local.drain()
    assert (first.get(), second.get(), get_job(UUID(first.id).hex)) == (1, 2, first)
    with pytest.raises(Superseded, match=second.id):
        first.retry()
    local.advance(120)
    local.drain()
    with pytest.raises(JobNotFound):
        first.get()
    assert_empties(site, local)


@local_stores
def test_a_call_during_a_run_gets_a_handle_on_the_next(local):
    first = count.delay("a")
    end = begin(local, first)
    second = count.delay("a")
    assert (first.state, second.state, count.delay("a")) == ("STARTED", "PENDING", second)
    end()
    local.drain()
    assert (first.get(), second.get()) == ("elsewhere", 1)


@local_stores
def test_a_job_from_a_transaction_finds_the_run_that_its_call_was_merged_into(site, local):
    run = echo.delay(1)
    with transaction.atomic(site.alias):
        job = echo.delay(1)
    local.drain()
    local.advance(6 * DAY)
    local.drain()
    assert (job.get(), get_job(job.id)) == (1, run)
    assert_empties(site, local)


def test_a_run_knows_its_times_and_who_sent_it(local):
    flow = chain(sends.si("a").set(countdown=100)).delay()
    [sender] = flow.members()
    assert (sender.started_at, sender.ended_at, sender.parent, flow.parent) == (None, None, flow, None)
    assert abs(sender.sent_at - datetime.now(timezone.utc)) < timedelta(seconds=30)
    local.advance(100)
    local.drain()
    assert sender.sent_at + timedelta(seconds=100) <= sender.started_at < sender.ended_at < flow.ended_at
    assert (ledger.values("started"), get_job(flow.get()).parent) == ([sender.started_at.timestamp()], sender)


@local_stores
def test_a_charge_and_its_refund_stay_on_record_as_long_as_their_chain(site, local):
    set_flag("ship refuses")
    flow = chain(step(charge.si(1), undo=refund.s()), ship.si(1)).delay()
    local.drain()
    local.advance(170 * DAY)
    local.drain()
    charged, refunded = (get_job(ledger.read(name)[0].id) for name in ("charge", "refund"))
    member = next(flow.members())
    assert (member, member.get(), member.undo) == (charged, charged.get(), refunded)
    assert (charged.state, refunded.state, refunded.args, refunded.parent) == (
        "SUCCESS",
        "SUCCESS",
        [charged.get()],
        flow,
    )
    assert_empties(site, local)


@local_stores
@pytest.mark.parametrize("chains", [2, 7])
def test_a_step_that_only_failed_chains_wanted_is_undone_by_the_last_of_them(site, local, chains):
    flows = [chain(paid(1), broken.si(n).set(countdown=100 * n + 1)).delay() for n in range(chains)]
    for _ in flows:
        local.drain()
        assert effects(1) == ["charge"]
        local.advance(100)
    local.drain()
    assert effects(1) == ["charge", "refund"]
    assert [type(flow.result) for flow in flows] == [FlowError] * (chains - 1) + [ValueError]
    set_flag("mended")
    flows[0].retry()
    for _ in range(2):
        local.drain()
        local.advance(100)
    assert (effects(1), flows[0].state) == (["charge", "refund", "charge"], "SUCCESS")
    assert_empties(site, local)


@local_stores
def test_a_step_stays_if_one_of_the_chains_that_share_it_succeeds(local):
    chain(paid(1), mail.si(1)).delay()
    chain(paid(1), broken.si(1).set(countdown=30 * DAY)).delay()
    for _ in range(3):
        local.drain()
        local.advance(20 * DAY)
    assert effects(1) == ["charge", "mail"]


@local_stores
@pytest.mark.parametrize("key", ["", "upload"])
def test_a_producer_ends_that_is_retried_after_its_open_batch_was_resolved(local, key):
    job = upload.delay(key)
    local.drain()
    set_flag("mended")
    assert get_job(ledger.values("batch")[0]).resolve() and job.retry()
    assert (local.drain(), job.state, len(ledger.read("upload"))) == (1, "SUCCESS", 2)


@pytest.mark.stores("memory")
def test_fields_of_a_newer_release_survive_a_rewrite(local):
    store, flow = local.engine.store, chain(echo.si(1), echo.si(2)).delay()
    row = store.read([flow.id])[flow.id]
    data = json.decode(row.data[1:])
    data["later"], data["steps"][1]["later"] = {"_": [1]}, "nested"
    text = row.data[0] + json.encode(data).decode()
    store.commit(Change("newer", [Write(row.id, row.version, row.index, row.due, "", text, key=row.key)]))
    local.drain()
    data = json.decode(store.read([flow.id])[flow.id].data[1:])
    assert (flow.get(), data["later"], data["steps"][1]["later"]) == (2, {"_": [1]}, "nested")


@pytest.mark.stores("postgres", "mariadb", "sqlite")
def test_jobs_can_be_read_with_the_orm(site, local):
    jobs = [echo.apply_async([1], queue="low"), broken.delay("a"), echo.apply_async([2], countdown=100)]
    local.drain()
    echo.pause()
    rows = models.Job.objects.using(site.alias).order_by("sent_at")
    assert list(rows.values_list("id", "task", "queue", "state", "error", "sent_at", "ended_at")) == [
        (job.id, job.name, queue, job.state, error, job.sent_at, job.ended_at)
        for job, queue, error in zip(jobs, ("low", "celery", "celery"), ("", "ValueError", ""), strict=True)
    ]
