"""Every id that a publish signal announces gets a `task_postrun`."""

from collections import Counter
from contextvars import ContextVar

import celery
import pytest
from celery import signals
from django.db import transaction

from celery_idem import PER_CALL, Batch, Cancelled, KeyConflict, chain, get_job, group, idempotent_task, step
from celery_idem.runtime.engine import Engine

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import add, broken, callback, echo

request_id = ContextVar("request_id", default="")


@idempotent_task(key=PER_CALL)
def mail(to):
    return to


@idempotent_task(key="page", ttl=0)
def latest(page, number):
    return number


def published(headers, **_):
    ledger.write("published", headers["id"])


def ended(task_id, state, **_):
    request_id.set("")  # As libraries for request ids do.
    ledger.write("ended", task_id, state=state)


def watch():
    signals.before_task_publish.connect(published)
    signals.task_postrun.connect(ended)


@signals.worker_init.connect
def watch_worker(**_):
    watch()


@pytest.fixture(autouse=True)
def rows():
    watch()
    yield
    signals.before_task_publish.disconnect(published)
    signals.task_postrun.disconnect(ended)


def still_queued():
    return set(ledger.values("published")) - set(ledger.values("ended"))


def duplicates():
    echo.delay(1), echo.delay(1), echo.delay_many([[1], [2], [2]])


def steps():
    for _ in range(2):
        chain(echo.si(3), add.s(1), group(add.s(1), add.s(1)), on_failure=callback.s()).delay()
    chain(add.si(2, 1), add.s(1)).delay()


def a_failed_chain():
    undone = step(echo.si(4), undo=callback.s("undo"))
    chain(undone, broken.si("a"), step(echo.s(), undo=callback.s()), group(add.s(1)), on_failure=callback.s()).delay()


def an_undo_that_is_not_needed():
    chain(step(echo.si(5), undo=callback.s("undo"))).delay()


def a_revived_job():
    with pytest.raises(ValueError, match="b"):
        broken("b")
    broken.delay("b")


def jobs_that_no_worker_runs():
    for act in "revoke", "resolve", "forget":
        getattr(echo.apply_async([act], countdown=60), act)()
    echo.apply_async(["called"], countdown=60)
    echo("called")
    chain(echo.si(6), add.s(1)).apply_async(countdown=60).revoke()


def a_refused_call():
    echo.apply_async([7], idempotency_key="k")
    with pytest.raises(KeyConflict):
        echo.apply_async([8], idempotency_key="k")


def a_revoked_key():
    echo.delay("revoked").revoke()
    with pytest.raises(Cancelled):
        echo.delay("revoked")
    echo.delay_many([["revoked"]])
    with transaction.atomic(Engine.of().settings.database):
        job = echo.delay("revoked")
    assert job.failed()
    get_job(echo.si("revoked")).revoke(free=True)


def a_call_that_a_later_one_replaces():
    for number in range(3):
        latest.delay("page", number)


def a_batch():
    for _ in range(2):
        with Batch("b", on_success=callback.s("success"), on_failure=callback.s("failure")) as batch:
            batch.add([echo.si(9), echo.si(9)])


def celerys_canvases():
    for _ in range(2):
        celery.chain(mail.si(10), echo.s(), mail.s()).delay()
        mail.apply_async([11], task_id="named")


SENDS = [duplicates, steps, a_failed_chain, an_undo_that_is_not_needed, a_revived_job, jobs_that_no_worker_runs]
SENDS += [a_refused_call, a_revoked_key, a_call_that_a_later_one_replaces, a_batch, celerys_canvases]


@pytest.mark.stores("memory")
@pytest.mark.parametrize("send", SENDS)
def test_every_row_ends_once(local, send):
    send()
    local.drain()
    published, ended = Counter(ledger.values("published")), Counter(ledger.values("ended"))
    assert published
    assert {id: ended[id] for id in published} == published


@pytest.mark.stores("memory")
def test_a_merged_call_ends_as_ignored_and_leaves_its_senders_context_alone(local):
    request_id.set("request 1")
    echo.delay(1), echo.delay(1)
    assert ([entry.state for entry in ledger.read("ended")], request_id.get()) == (["IGNORED"], "request 1")


@pytest.mark.stores("postgres")
def test_every_row_ends_on_real_workers_and_after_a_transaction(site):
    site.configure({"lease": 20}, imports=[__name__])
    site.worker()
    for send in SENDS:
        send()
    with transaction.atomic(site.alias):
        duplicates(), steps()
    assert len(ledger.read("published")) > 50
    until(lambda: not still_queued())
