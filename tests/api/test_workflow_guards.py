"""What a deploy may change in a workflow, and the mistakes in replayed code that fail loudly."""

import asyncio
import time
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import pytest
from celery import shared_task
from django.db import connections, transaction

from celery_idem import BadArguments, ConfigError, FlowError, IdemError, chain, remember, sleep, workflow
from celery_idem.django.models import Outbox
from celery_idem.runtime import journal

from ..support import ledger
from ..support.faults import DAY
from ..support.workflows import charge, collect, deploy, notify, paid, ran, refund, remind, ship, start

pytestmark = pytest.mark.stores("memory")


@shared_task
def plain():
    ledger.write("plain")


def finish(local):
    for _ in range(3):
        local.drain()
        local.advance(2 * DAY)
    local.drain()


def test_a_deploy_may_add_drop_and_reorder_steps_of_different_tasks(local):
    job = start(lambda: [remind("a"), charge("c"), notify("n"), sleep(DAY)])
    local.drain()
    deploy(lambda: [notify("n"), refund("new"), charge("c"), sleep(DAY), ship("s"), remind("b")])
    finish(local)
    assert job.get() == ["n", "new", "c", None, "s", "b"]
    assert ran() == ["remind", "charge", "notify", "refund", "ship", "remind"]


@pytest.mark.parametrize("added", [False, True])
def test_a_changed_call_ahead_of_the_recorded_one_fails_before_it_runs(local, added):
    def changed():
        added and notify("new")
        with suppress(Exception):
            charge(2)
        refund(1)

    job = start(original := lambda: [charge(1), sleep(DAY)])
    local.drain()
    deploy(changed)
    finish(local)
    with pytest.raises(FlowError, match=r"charge.*remember"):
        job.get()
    assert ran() == ["charge", *["notify"] * added]
    deploy(original), job.retry(), local.drain()
    assert job.successful()


@pytest.mark.parametrize(
    "call", [charge, notify, paid.wait, lambda value: remember(str, value), lambda v: chain(ship.si(v)).delay()]
)
def test_the_time_as_an_argument_fails_the_workflow(local, call):
    job = start(lambda: [call(time.time_ns()), sleep(1)])
    local.drain(), job.retry()
    finish(local)
    assert type(job.result) is FlowError and len(ran()) <= 1


def test_a_sleep_keeps_its_end_when_its_time_changes_or_another_is_dropped(local):
    moving = start(lambda: [sleep(datetime.now(timezone.utc) + timedelta(hours=1)), "woke"], "moving")
    job = start(lambda: [sleep(1), notify(1), sleep(10 * DAY), ship(1)])
    finish(local)
    deploy(lambda: [notify(1), sleep(DAY), ship(1)])
    job.retry(), local.drain()
    assert (moving.get()[1], ran()) == ("woke", ["notify"])
    finish(local)
    assert ran() == ["notify", "ship"]


def test_a_new_lambda_does_not_get_the_value_of_another(local):
    job = start(lambda: [remember(lambda: abs(-1)), sleep(DAY)])
    local.drain()
    deploy(lambda: [remember(lambda: str(2)), remember(lambda: abs(-5)), sleep(DAY)])
    finish(local)
    assert job.get() == ["2", 1, None]


@pytest.mark.parametrize("again", [lambda: charge(1), lambda: chain(ship.si(1), charge.si(1)).delay()])
def test_asking_twice_for_one_keyed_job_is_refused(local, again):
    job = start(lambda: [charge(1), again()])
    local.drain()
    with pytest.raises(BadArguments, match=r"twice.*charge"):
        job.get()
    assert ran() == ["charge"]


def write(site):
    return Outbox.objects.using(site.alias).filter(name="none").update(entry="")


def in_transaction(site):
    with transaction.atomic(site.alias):
        charge(1)


def raw_write(site):
    connections[site.alias].cursor().execute("/* note */ WITH one AS (SELECT 1) DELETE FROM celery_idem_outbox_entries")


MISTAKES = {
    "remember": write,
    "idempotent_task": raw_write,
    "plain Celery task": lambda site: plain.delay(),
    "inside a transaction": in_transaction,
    r"get\(timeout=0\)": lambda site: notify.apply_async(countdown=100 * DAY).ready(),
    r"\.apply\(\)": lambda site: charge.apply([1]),
    "another thread": lambda site: asyncio.run(asyncio.to_thread(charge, 1)),
    "Pass the function": lambda site: remember(time.time()),
    "cannot compare": lambda site: remember(str, object()),
}


@pytest.mark.parametrize("remedy", MISTAKES)
@pytest.mark.parametrize("eager", [False, True])
def test_a_mistake_fails_the_workflow_and_names_the_remedy_even_if_it_is_caught(local, site, remedy, eager):
    def main():
        try:
            MISTAKES[remedy](site)
        except Exception:
            refund(1)

    local.configure(task_always_eager=eager)
    job = start(main)
    local.drain()
    with pytest.raises(FlowError, match=remedy):
        job.get()
    assert set(ran()) <= {"notify"}


def test_reads_are_allowed_and_so_is_anything_inside_remember(local, site):
    def main():
        Outbox.objects.using(site.alias).count()
        remember(lambda: [write(site), plain.delay().id])
        return charge(1)

    job = start(main)
    local.drain()
    assert (job.get(), sorted(ran()), write(site)) == (1, ["charge", "plain"], 0)


def swallow_once():
    try:
        try:
            sleep(DAY)
        finally:
            notify("finally")
    except:  # noqa: E722
        refund(1)
    return "done"


def swallow_for_ever():
    while True:
        try:
            sleep(DAY)
            break
        except:  # noqa: E722
            continue
    notify("finally")
    return "done"


@pytest.mark.parametrize("function", [swallow_once, swallow_for_ever])
def test_a_wait_cannot_be_swallowed(local, function):
    job = start(function)
    local.drain()
    assert (job.state, ran()) == ("STARTED", [])
    finish(local)
    assert (job.get(), ran()) == ("done", ["notify"])


def test_a_run_with_too_many_calls_is_refused(local):
    job = start(lambda: [remember(int) for _ in range(journal.MOST_CALLS + 1)])
    local.drain()
    with pytest.raises(FlowError, match="more than 10,000 calls"):
        job.get()


def test_what_cannot_be_a_workflow_is_refused_by_name(local):
    async def coroutine():
        pass

    with pytest.raises(ConfigError, match=r"coroutine.*async def"):
        workflow(coroutine)
    for option, value in {"ttl": 0, "atomic": True, "bind": True}.items():
        with pytest.raises(ConfigError, match=f"swallow_once.*{option}="):
            workflow(**{option: value})(swallow_once)
    with pytest.raises(RuntimeError, match=r"\.delay\(\)"):
        collect(1)
    for outside in (lambda: sleep(1), lambda: remember(int), lambda: paid.wait(1)):
        with pytest.raises(IdemError, match="@workflow"):
            outside()
