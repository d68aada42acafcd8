"""What `Event` promises."""

from contextlib import suppress
from textwrap import dedent

import pytest
from django.db import transaction

from celery_idem import BadArguments, Event, RetryPolicy, idempotent_task

from ..support import ledger
from ..support.tasks import echo

shipped = Event("tests.shipped")


@shipped.subscribe
@idempotent_task(queue="critical")
def invoice(order_id: int, note=""):
    ledger.note("invoice", order_id)


@Event("tests.shipped").subscribe
@idempotent_task(queue="low", retry=RetryPolicy(wait=60))
def report(order_id: int):
    if ledger.note("report", order_id) == 1:
        raise ConnectionError


def runs():
    return sorted((entry.what, entry.value, entry.queue) for entry in ledger.read())


def test_each_subscriber_runs_once_with_its_own_queue_and_retries(local):
    first = shipped.publish(42)
    local.drain()
    assert [job.state for job in first] == ["SUCCESS", "RETRY"]
    again = shipped.publish(order_id="42")
    assert again == first
    assert [job.duplicate for job in first + again] == [False, False, True, True]
    local.advance(200)
    local.drain()
    assert runs() == [("invoice", 42, "critical"), ("report", 42, "low"), ("report", 42, "low")]


def test_publishing_follows_the_transaction(local, site):
    with transaction.atomic(site.alias):
        with suppress(OSError), transaction.atomic(site.alias):
            shipped.publish(1)
            raise OSError
        jobs = shipped.publish(2)
        assert [local.engine.read(job.id) for job in jobs] == [None, None]
    local.drain()
    assert runs() == [("invoice", 2, "critical"), ("report", 2, "low")]


@pytest.mark.stores("memory")
def test_an_event_reaches_all_subscribers_or_none(local, site):
    with pytest.raises(BadArguments, match="report"):
        shipped.publish(1, note="only one of them takes this")
    mixed = Event(site.name)
    mixed.subscribe(echo)
    mixed.subscribe(site.app.task(name="plain", shared=False)(runs))
    with pytest.raises(TypeError, match="plain subscribes"):
        mixed.publish(1)
    with pytest.raises(TypeError, match="above @idempotent_task"):
        mixed.subscribe(runs)
    assert (Event("tests.unheard").publish(1), local.drain()) == ([], 0)


@pytest.mark.stores("redis")
def test_threads_of_a_web_process_find_subscribers_without_setting_django_up_again(site, tmp_path):
    (tmp_path / "found").mkdir()
    (tmp_path / "found/__init__.py").touch()
    subscriber = """
        import time
        from celery_idem import Event, idempotent_task
        time.sleep(0.3)  # A slow import, during which the other threads publish.
        @Event("sold").subscribe
        @idempotent_task
        def react(n): ...
    """
    (tmp_path / "found/tasks.py").write_text(dedent(subscriber))
    (tmp_path / "listed.py").write_text(dedent(subscriber))
    site.configure(imports=["listed"])
    publisher = """
        from concurrent.futures import ThreadPoolExecutor
        from django.core import checks
        from django.urls import get_script_prefix, set_script_prefix
        from celery_idem import Event

        def request(n):
            set_script_prefix("/shop/")
            return *sorted(job.name for job in Event("sold").publish(n)), get_script_prefix()

        checks.register(lambda **_: print("checks ran") or [])
        app.set_default()
        app.autodiscover_tasks(["found"])
        print(set(ThreadPoolExecutor(4).map(request, range(4))))
    """
    process = site.python(dedent(publisher), env={"PYTHONPATH": str(tmp_path), "CELERY_SKIP_CHECKS": ""})
    process.wait(60)
    assert process.output().strip() == "{('found.tasks.react', 'listed.react', '/shop/')}"
