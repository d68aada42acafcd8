"""What a call changes in the waiting job that it is merged into: its time, and with `ttl=0` its arguments."""

from datetime import datetime, timedelta, timezone

import pytest
from django.db import transaction

from celery_idem import (
    PER_CALL,
    BadArguments,
    ConfigError,
    IdempotentTask,
    InProgress,
    JobNotFound,
    Limit,
    RetryPolicy,
    chain,
    get_job,
    idempotent_task,
    sleep,
)
from celery_idem.model.rows import Phase

from ..support import ledger
from ..support.faults import assert_consistent
from ..support.ledger import until
from ..support.tasks import echo
from ..support.workflows import scripted, start
from .test_states import begin

local_stores = pytest.mark.stores("memory", "redis", "postgres")


@idempotent_task(key="sku", ttl=0, limit=Limit(concurrency=1, per="shop"))
def set_price(sku, cents, shop="main"):
    ledger.note("price", cents)


@idempotent_task(key="page", debounce=30)
def reindex(page, edit):
    ledger.note("reindex", edit)


@idempotent_task(key="page", debounce=1.5, max_delay=2)
def reindex_soon(page, edit):
    ledger.note("reindex", edit)


@idempotent_task(retry=RetryPolicy(wait=60, max_wait=60))
def books(name):
    echo.apply_async([name], countdown=1000)
    if ledger.note("books") == 1:
        raise ConnectionError


def runs_after(local, seconds):
    """Nothing runs until shortly before this time. Returns how many jobs run then."""
    local.advance(seconds - 5)
    assert local.drain() == 0
    local.advance(5)
    return local.drain()


@local_stores
@pytest.mark.parametrize(
    "make", [lambda value: echo.si(value), lambda value: chain(echo.si(value))], ids=["task", "flow"]
)
def test_a_job_follows_a_call_that_names_another_time(local, make):
    for countdown in (1000, 100, 500):
        make("a").apply_async(countdown=countdown)
    assert runs_after(local, 500) == 1
    for hours in (1, 3):
        make("b").apply_async(eta=datetime.now(timezone.utc) + timedelta(hours=hours))
    assert runs_after(local, 3 * 3600) == 1


@local_stores
def test_a_duplicate_a_step_or_a_retried_sender_never_postpones_a_job(local):
    books.delay("a")
    local.drain()
    get_job(echo.si("a")).reschedule(countdown=500)
    local.advance(100)
    local.drain()
    chain(echo.si("a").set(countdown=2000)).delay()
    assert runs_after(local, 400) == 1
    echo.apply_async(["b"], countdown=100)
    local.advance(50)
    echo.apply_async(["b"], countdown=100)
    assert runs_after(local, 50) == 1


@local_stores
def test_a_message_from_celery_moves_a_job_too(site, local):
    for countdown in (100, 500):
        echo.apply_async(["a"], countdown=countdown, task_id=f"message-{countdown}")
    assert get_job("message-100").reschedule(countdown=900)
    local.advance(890)
    local.drain()
    assert ledger.values("echo") == []
    local.advance(10)
    local.drain()
    assert ledger.values("echo") == ["a"]


@local_stores
def test_reschedule_moves_any_waiting_job_and_no_other(local):
    ready, held = set_price.delay("a", 1), set_price.delay("b", 2)
    assert ready.reschedule(countdown=200) and held.reschedule(countdown=timedelta(seconds=100))
    assert (runs_after(local, 100), runs_after(local, 100), ledger.values("price")) == (1, 1, [2, 1])
    assert not ready.reschedule(countdown=1)
    with pytest.raises(BadArguments, match="either"):
        ready.reschedule()


@local_stores
@pytest.mark.parametrize("running", [False, True])
def test_with_ttl_0_the_last_call_gives_the_arguments_and_the_routing(local, running):
    end = begin(local, set_price.delay("a", 900)) if running else lambda: None
    set_price.delay("a", 1000)
    job = set_price.apply_async(["a", 1200, "outlet"], queue="low")
    end()
    assert_consistent(local.engine.store)
    local.drain()
    assert ([(entry.value, entry.queue) for entry in ledger.read("price")], job.state) == ([(1200, "low")], "SUCCESS")


@local_stores
@pytest.mark.parametrize("ran", [False, True])
def test_a_call_that_was_held_up_in_the_outbox_does_not_overwrite_a_later_one(site, local, monkeypatch, ran):
    with monkeypatch.context() as patch, transaction.atomic(site.alias):
        patch.setattr(local.engine.transactions, "_committed", lambda alias: None)  # Its sender dies at the commit.
        set_price.delay("a", 1000)
    set_price.delay("a", 1200)
    if ran:
        local.drain()
    local.engine.transactions.deliver_outbox()
    local.drain()
    assert ledger.values("price") == [1200] * (1 + ran)


@local_stores
def test_edits_in_a_row_cause_one_run_with_the_last_ones_arguments(local):
    for edit in range(9):
        reindex.delay("home", edit)
        local.advance(20)
        assert local.drain() == 0
    assert (runs_after(local, 11), ledger.values("reindex")) == (1, [8])


@local_stores
def test_edits_that_never_stop_cause_a_run_every_max_delay(local):
    for edit in range(45):
        reindex.delay("home", edit)
        local.advance(20)
        local.drain()
    assert ledger.values("reindex") == [14, 29, 44]


@local_stores
def test_an_edit_during_a_run_is_debounced_too(local):
    end = begin(local, reindex.delay("home", 0))
    job = reindex.delay("home", 1)
    local.advance(20)
    assert reindex.delay("home", 2) == job
    end()
    assert job.snapshot.phase is Phase.LATER
    assert (runs_after(local, 31), ledger.values("reindex")) == (1, [2])


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    "options",
    [{"debounce": 5, "ttl": 60}, {"debounce": 5, "key": PER_CALL}, {"debounce": 5, "max_delay": 1}, {"max_delay": 1}],
)
def test_options_that_contradict_debounce_are_refused(site, local, options):
    task = site.app.task(base=IdempotentTask, shared=False, name="wrong", **options)(echo.run)
    with pytest.raises(ConfigError, match=r"wrong: (debounce|max_delay)"):
        task.delay(1)


@local_stores
def test_a_job_or_flow_is_found_by_its_call_and_nothing_is_sent(local):
    flow = chain(echo.si(1), echo.s())
    for call in (flow, echo.si(1)):
        with pytest.raises(JobNotFound, match="this call"):
            get_job(call)
    sent = flow.delay()
    assert (get_job(flow), get_job(echo.s(value=1))) == (sent, next(sent.members()))


def test_on_workers_a_reminder_moves_and_edits_are_debounced(site):
    site.configure({"lease": 20}, imports=[__name__])
    site.worker()
    with transaction.atomic(site.alias):
        for edit in range(9):
            job = reindex_soon.delay("home", edit)
        echo.apply_async(["cancelled"], countdown=1)
        get_job(echo.si("cancelled")).revoke(free=True)
        reminder = echo.apply_async(["cancelled"], countdown=3600)
    with pytest.raises(KeyError), transaction.atomic(site.alias):
        get_job(echo.si("cancelled")).revoke()
        raise KeyError
    job.get(30)
    assert (ledger.values("reindex"), reminder.state) == ([8], "PENDING")
    until(lambda: reindex_soon.delay("home", "endless") and "endless" in ledger.values("reindex"))
    assert get_job(echo.si("cancelled")).reschedule(countdown=0)
    assert until(lambda: ledger.values("echo")) == ["cancelled"]


@pytest.mark.stores("memory")
@pytest.mark.parametrize("kind", ["chain", "workflow"])
def test_a_flow_can_be_rescheduled_until_it_begins_and_then_says_that_it_cannot(local, kind):
    if kind == "chain":
        job = chain(echo.si(1), echo.si(2).set(countdown=1000)).apply_async(countdown=50)
    else:
        job = start(lambda: [echo(1), sleep(1000)], countdown=50)
        assert get_job(scripted.si("main")) == job
    assert job.reschedule(countdown=100) and runs_after(local, 100)
    with pytest.raises(InProgress, match="has begun"):
        job.reschedule(countdown=0)


@pytest.mark.stores("memory")
def test_with_ttl_0_a_direct_call_runs_the_waiting_job_with_its_own_arguments(local):
    job = set_price.delay("a", 1)
    set_price("a", 2)
    assert (local.drain(), job.state, ledger.values("price")) == (0, "SUCCESS", [2])


@pytest.mark.stores("memory")
def test_with_ttl_0_the_next_run_does_not_overwrite_a_later_direct_call(local):
    end = begin(local, set_price.delay("a", 1))
    set_price.delay("a", 2)
    end(Phase.BACKOFF)
    set_price("a", 3)
    local.drain()
    assert ledger.values("price") == [3, 3]


@idempotent_task(key="sku", ttl=0, on_crash="fail")
def push_price(sku, cents):
    ledger.note("price", cents)


@pytest.mark.stores("memory")
@pytest.mark.parametrize(("action", "pushed"), [("resolve", [1, 3]), ("retry", [1, 1, 3])])
def test_with_ttl_0_a_call_waits_behind_a_run_whose_outcome_is_unknown(local, action, pushed):
    local.crash(push_price)
    unknown = push_price.delay("a", 1)
    local.drain()
    push_price.delay("a", 2), push_price.delay("a", 3)
    assert local.drain() == 0
    getattr(unknown, action)()
    local.drain()
    assert ledger.values("price") == pushed
