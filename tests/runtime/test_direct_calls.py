"""A direct call of a PER_CALL task is a function call, and that of a keyed task agrees with its replay."""

from collections import namedtuple

import pytest

from celery_idem import PER_CALL, ResultUnavailable, RetryPolicy, find_jobs, get_job, idempotent_task

from ..support import ledger
from ..support.crowd import counted
from ..support.ledger import until
from ..support.tasks import echo

pytestmark = pytest.mark.stores("memory")
Point = namedtuple("Point", "x y")
VALUES = {"plain": [1], "typed": {1: ("a", {2})}, "named": Point(1, 2), "opaque": object()}


@idempotent_task(key=PER_CALL)
def same(value, count: int = 0):
    ledger.note("same")
    return count or value


@idempotent_task(key=PER_CALL)
def fill(rows, each=None):
    ledger.note("fill")
    rows.append(each() if each else 1)


@idempotent_task(key=PER_CALL)
def fetch(name):
    ledger.note("fetch", name)
    return VALUES[name]


@idempotent_task
def keyed(name):
    return VALUES[name]


def twice(local, site, body):
    """What the body returned on each of two attempts."""
    seen = []

    @idempotent_task(app=site.app, name="caller", shared=False, retry=RetryPolicy(wait=0))
    def caller():
        seen.append(body())
        assert len(seen) == 2

    job = caller.delay()
    local.drain()
    assert job.successful()
    return seen


@pytest.mark.parametrize("name", VALUES)
def test_a_call_gets_and_returns_the_very_objects(local, name):
    assert same(VALUES[name]) is VALUES[name]
    assert [job.state for job in find_jobs(task=same)] == ["SUCCESS"]


def test_a_call_fills_a_list_and_calls_a_callback(local):
    fill(rows := [], each=lambda: "called")
    assert rows == ["called"]


def test_an_annotation_changes_no_argument(local):
    job = same.delay(None, "007")
    local.drain()
    assert (job.get(), same(None, "007")) == ("007", "007")


def test_a_call_that_does_not_fit_is_a_type_error(local):
    with pytest.raises(TypeError, match="cannot take this call"):
        same(object(), 1, 2)


@pytest.mark.parametrize(("name", "runs"), [("plain", 1), ("typed", 1), ("named", 2), ("opaque", 2)])
def test_a_retried_caller_gets_a_stored_result_only_if_it_is_just_the_same(local, site, name, runs):
    seen = twice(local, site, lambda: fetch(name))
    assert ([repr(value) for value in seen], len(ledger.read("fetch"))) == ([repr(VALUES[name])] * 2, runs)


@pytest.mark.parametrize("each", [None, lambda: 1])
def test_a_retried_caller_has_its_list_filled_again(local, site, each):
    def body():
        fill(rows := [], each)
        return rows

    assert twice(local, site, body) == [[1], [1]]


def test_the_first_call_of_a_keyed_task_agrees_with_its_replay(local):
    assert [repr(keyed("named")), repr(keyed("named"))] == ["[1, 2]", "[1, 2]"]
    for _ in range(2):
        with pytest.raises(ResultUnavailable, match="not JSON serializable"):
            keyed("opaque")


@pytest.mark.stores("redis", "postgres")
def test_replays_are_all_counted_and_take_one_request_each(site):
    echo(1)
    with counted(site.engine.store) as trips:
        assert [echo(1) for _ in range(50)] == [1] * 50
    assert len(trips) < 75
    until(lambda: get_job(echo.si(1)).snapshot.skipped == 50)
