"""What an event with a key promises to the workflows that wait for it."""

from contextlib import suppress

import pytest
from django.db import transaction

from celery_idem import BadArguments, ConfigError, Event, FlowError, idempotent_task, sleep
from celery_idem.machine import channels

from ..support import ledger
from ..support.faults import DAY, assert_empties, rival_at
from ..support.workflows import notify, paid, script, scripted, start

memory = pytest.mark.stores("memory")


def later(local, seconds):
    local.drain()
    local.advance(seconds)
    local.drain()


def payments(count, timeout=10):
    return lambda: [(payment or {}).get("id") for payment in (paid.wait(42, timeout) for _ in range(count))]


def test_publications_are_consumed_once_each_in_order_and_equal_ones_are_one(local):
    paid.publish(42, id="a")
    job = start(payments(3))
    local.drain()
    paid.publish(id="a", invoice_id="42")
    paid.publish(43, id="other")
    paid.publish(invoice_id=42, id="b")
    later(local, 11)
    assert job.get() == ["a", "b", None]


@memory
def test_a_timeout_stays_a_timeout_and_the_late_publication_goes_to_the_next_wait(local):
    job = start(lambda: [paid.wait(42, 10), sleep(100), paid.wait(42, 0)])
    local.drain()
    local.advance(11)  # No worker has noticed yet.
    paid.publish(42)
    later(local, 101)
    assert job.get() == [None, None, {"invoice_id": 42}]


@memory
def test_a_publication_in_time_counts_even_if_the_workers_are_late(local):
    job = start(payments(1))
    local.drain()
    paid.publish(42, id="a")
    local.advance(DAY)
    local.drain()
    assert job.get() == ["a"]


@memory
def test_every_workflow_gets_each_publication(local, monkeypatch):
    monkeypatch.setattr(channels, "PAGE", 3)
    jobs = [start(payments(2, None), f"reader {number}") for number in range(8)]
    for id in "ab":
        local.drain()
        paid.publish(42, id=id)
    local.drain()
    assert [job.get() for job in jobs] == [["a", "b"]] * 8


@memory
def test_a_key_does_not_consume_a_publication_again_in_its_next_run(local):
    paid.publish(42, id="a"), paid.publish(42, id="b")
    results = []
    for _ in range(3):
        job = start(payments(1))
        later(local, 11)
        results += job.get()
        job.forget()
    assert results == ["a", "b", None]


@memory
def test_a_publication_lasts_a_week_and_as_long_as_the_workflows_that_were_open(local, site):
    patient = start(lambda: [sleep(30 * DAY), payments(1)()], "patient")
    local.drain()
    paid.publish(42, id="a")
    later(local, 6 * DAY)
    soon = start(payments(1), "soon")
    later(local, 2 * DAY)
    too_late = start(payments(1), "too late")
    later(local, DAY)
    paid.publish(42, id="a")  # It is still kept for the first workflow, which must not hide it from a new one.
    again = start(payments(2), "again")
    for _ in range(4):
        later(local, 8 * DAY)
    assert [job.get() for job in (patient, soon, too_late, again)] == [[None, ["a"]], ["a"], [None], ["a", None]]
    assert_empties(site, local)


@memory
@pytest.mark.parametrize("end", ["revoke", "forget", "resolve"])
def test_a_wait_that_is_given_up_leaves_nothing_behind(local, site, end):
    job = start(payments(1, None))
    local.drain()
    getattr(job, end)()
    local.drain()
    assert_empties(site, local)


@pytest.mark.stores("redis", "postgres")
def test_publishing_follows_the_transaction(local, site):
    job = start(payments(2))
    local.drain()
    with transaction.atomic(site.alias):
        with suppress(OSError), transaction.atomic(site.alias):
            paid.publish(42, id="rolled back")
            raise OSError
        paid.publish(42, id="committed")
    later(local, 11)
    assert job.get() == ["committed", None]


@memory
@pytest.mark.parametrize("rival", ["publisher", "worker"])
def test_a_publication_is_seen_wherever_it_falls_among_the_requests_of_the_wait(local, rival):
    for point in range(30):
        script[f"race {point}"] = lambda point=point: paid.wait(point)
        job = scripted.delay(f"race {point}")
        publish = lambda point=point: paid.publish(point)  # noqa: E731
        first, second = (local.drain, publish) if rival == "publisher" else (publish, local.drain)
        with rival_at(local.engine.store, point, second) as interrupted:
            first()
        if not interrupted:
            break
        local.drain()
        assert job.get() == {"invoice_id": point}
    assert 0 < point < 29


@memory
def test_subscribers_and_workflows_get_the_same_publication_also_from_a_workflow(local):
    event = Event("tests.workflows.signed", key="contract")

    @event.subscribe
    @idempotent_task(name="tests.workflows.archive")
    def archive(contract, by):
        ledger.note("archive", by)

    waiting = start(lambda: event.wait(1)["by"], "waiting")
    start(lambda: [len(Event("tests.workflows.signed").publish(1, by="ann")), notify(1)])
    local.drain()
    assert (waiting.get(), ledger.values("archive")) == ("ann", ["ann"])


@memory
def test_wrong_uses_are_refused_by_name(local):
    for args, kwargs in [((), {"cents": 1}), ((1, 2), {}), ((1,), {"invoice_id": 1}), ((None,), {}), ((1.5,), {})]:
        with pytest.raises(BadArguments, match="invoice_id"):
            paid.publish(*args, **kwargs)
    with pytest.raises(ConfigError, match="elsewhere"):
        Event(paid.name, key="id")
    job = start(lambda: Event("tests.workflows.keyless").wait(1))
    local.drain()
    with pytest.raises(FlowError, match="has no key"):
        job.get()
