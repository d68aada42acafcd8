"""What happened to order 4711: the exact search, short ids, and the timeline."""

import os
from dataclasses import replace
from uuid import UUID

import pytest

from celery_idem import chain, find_jobs, group, idempotent_task
from celery_idem.api import queries
from celery_idem.ops import lists
from celery_idem.ops.search import searched
from celery_idem.ops.timeline import timeline

from ..support.orders import order, pay, ship
from ..support.tasks import echo, flaky

in_memory = pytest.mark.stores("memory")


@idempotent_task(name="order.check_out")
def check_out(cart_id):
    order(4711).delay()


def ids(jobs):
    return sorted(job.id for job in jobs)


def test_arguments_match_exactly_on_every_page_of_every_store(local, monkeypatch):
    monkeypatch.setattr(queries, "SIFT", 3)
    ship.delay_many((n,) for n in (47110, 14711, 471, "04711", [4711], *range(10)))
    echo.delay(4711)
    eta = {"eta": "2100-01-01T00:00:00+00:00"}  # These share their place in the index.
    same = [ship.delay(4711), ship.delay("4711"), pay.delay(4711, "x" * 3000)]
    same += [pay.apply_async([], {"order_id": 4711, "note": n}, **eta) for n in range(7)]
    assert ids(find_jobs(arguments={"order_id": 4711})) == ids(searched(find_jobs(), "order_id=4711")) == ids(same)
    assert find_jobs(pay, arguments={"order_id": 4711, "note": 3}).count() == 1
    for value in (UUID(int=0xABC << 100), "Ann O'Lee", "№ é", None, True, 2.5):
        job = pay.delay(1, value)
        assert list(find_jobs(arguments={"note": value})) == list(searched(find_jobs(), f'note="{value}"')) == [job]
    assert find_jobs(arguments={"order_id": 4711}).revoke() == 10
    assert find_jobs(state="REVOKED").count() == 10


@in_memory
def test_words_match_whole_and_an_empty_filter_is_refused(local):
    wanted, _ = ship.delay(4711), ship.delay(47110)
    assert list(searched(find_jobs(), "4711")) == [wanted]
    assert searched(find_jobs(), "order.ship").count() == 2
    with pytest.raises(TypeError, match="at least one"):
        find_jobs(arguments={})


@in_memory
def test_a_search_that_runs_out_of_time_goes_on_where_it_stopped(local, monkeypatch):
    monkeypatch.setattr(queries, "SIFT", 5)
    wanted = [ship.delay(4711)]
    ship.delay_many((n,) for n in range(30))
    wanted.append(pay.delay(4711))
    selection, found, requests = searched(find_jobs(), "order_id=4711"), [], 0
    while selection:
        runs, place = lists.first(selection, seconds=0)
        selection, found, requests = place and replace(selection, before=place), found + runs, requests + 1
    assert ids(found) == ids(wanted)
    assert requests > 5


def test_a_short_id_names_its_job(local, cli):
    job, _ = echo.delay(1), echo.delay(2)
    assert cli("show", job.id[:8].upper(), "--json")["job"]["id"] == job.id
    cli("revoke", job.id[:8], "--yes")
    assert job.state == "REVOKED"
    assert "There is no job" in cli("show", job.id[:7], status=1)


@in_memory
def test_a_short_id_that_two_jobs_share_is_refused(local, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "urandom", lambda size, real=os.urandom: (b"\xab" * 4 + real(size))[:size])
        jobs = [echo.delay(1), echo.delay(2)]
    assert "Several ids start with abababab" in cli("revoke", "abababab", "--yes", status=1)
    assert [job.state for job in jobs] == ["PENDING"] * 2


@in_memory
def test_the_timeline_tells_who_sent_what_and_what_was_undone(local, cli):
    check_out.delay(1), order(47110).delay()
    local.drain()
    events = timeline(local.engine, lists.first(find_jobs(arguments={"order_id": 4711}))[0])
    assert [(event.job.task, event.what, event.other and event.other.task) for event in events] == [
        ("celery_idem.chain", "Sent by", "order.check_out"),
        ("order.pay", "Sent by", "celery_idem.chain"),
        ("order.pay", "Succeeded", None),
        ("order.reserve", "Sent by", "celery_idem.chain"),
        ("order.reserve", "Failed", None),
        ("order.refund", "Sent to undo", "order.pay"),
        ("order.refund", "Succeeded, and so has undone", "order.pay"),
        ("celery_idem.chain", "Failed", None),
    ]
    assert "SoldOut: nothing is left for order 4711" in cli("timeline", "order_id=4711")
    shown = cli("show", events[1].job.id, "--json")
    assert (shown["job"]["undone"], shown["undo"]["task"]) == (True, "order.refund")
    assert shown["sender"]["id"] == events[0].job.id


@in_memory
def test_the_timeline_has_attempts_and_merged_calls_and_no_other_orders(local):
    group(chain(ship.si(n), flaky.si(f"mail {n}", 1)) for n in (1, 2)).delay()
    ship.delay(1)
    for _ in range(2):
        local.drain()
        local.advance(5)
    ship.delay(1)
    events = timeline(local.engine, lists.first(find_jobs(arguments={"order_id": 1}))[0])
    details = [event.detail for event in events]
    assert "ConnectionError: mail 1" in details
    assert "2 more calls merged into it, 1 after it had succeeded" in details
    assert {event.job.arguments for event in events if event.job.task == ship.name} == {"order_id=1"}
