"""Members add to a batch without writing its row, so whatever else happens to it meanwhile must not miss them."""

from itertools import count

import pytest

from celery_idem import Batch, Cancelled, KeyConflict, RetryPolicy, current_job, idempotent_task

from ..support.faults import assert_consistent, rival_at

pytestmark = pytest.mark.stores("memory", "postgres")
handles, during, ran = {}, {}, []


@idempotent_task(retry=RetryPolicy(attempts=1))
def member(name):
    handles[name] = current_job().batch
    ran.append(name)
    during.pop(name, lambda: None)()


def add(name, child):
    try:
        handles[name].add(member.si(child))
    except (Cancelled, KeyConflict):
        return False
    return True


def at_every_point(local, play):
    """`play` runs a rival before the request with the number that it is given, and returns whether there was one."""
    for point in count():
        ran.clear()
        reached = play(point, f"parent{point}", f"child{point}")
        assert_consistent(local.engine.store)
        if not reached:
            assert point > 1
            return


def test_a_member_that_is_added_while_its_batch_is_revoked_does_not_run(local):
    def play(point, parent, child):
        def revoke():
            with rival_at(local.engine.store, point, lambda: add(parent, child)) as rival:
                batch.job.revoke()
            reached.extend(rival)

        reached, during[parent] = [], revoke
        with Batch() as batch:
            batch.add(member.si(parent))
        local.drain()
        assert (ran, batch.job.state) == ([parent], "REVOKED")
        return reached

    at_every_point(local, play)


def test_a_member_that_is_added_twice_at_once_counts_once_although_it_has_run_before(local):
    def play(point, parent, child):
        def add_twice():
            with rival_at(local.engine.store, point, lambda: add(parent, child)) as rival:
                add(parent, child)
            reached.extend(rival)

        reached, during[parent] = [], add_twice
        member.delay(child)
        local.drain()
        with Batch() as batch:
            batch.add(member.si(parent))
        local.drain()
        assert batch.job.get()["total"] == 2
        return reached

    at_every_point(local, play)


def test_a_batch_waits_for_a_member_that_is_added_while_its_last_one_fails(local):
    def play(point, parent, child):
        added, during[parent] = [], lambda: 1 / 0
        during[child] = lambda: added.append(batch.job.state)
        with Batch() as batch:
            batch.add(member.si(parent))

        def late():
            if parent in ran and add(parent, child):
                added.append(True)

        with rival_at(local.engine.store, point, late) as rival:
            local.drain()
        local.drain()
        assert (added, batch.job.state) in (([], "FAILURE"), ([True, "STARTED"], "FAILURE"))
        return rival

    at_every_point(local, play)


def test_a_member_of_two_batches_adds_to_both_but_not_to_a_batch_further_up(local):
    def open_two():
        for name in ("first", "second"):
            with Batch(name) as batch:
                batch.add(member.si("shared"))
            inner.append(batch.job)

    inner = []
    during.update(opener=open_two, shared=lambda: add("shared", "child"))
    with Batch() as outer:
        outer.add(member.si("opener"))
    local.drain()
    assert [job.get()["succeeded"] for job in (*inner, outer.job)] == [2, 2, 1]


def test_a_member_of_two_batches_still_adds_when_one_of_them_is_revoked(local):
    batches = [Batch(), Batch()]
    for batch in batches:
        with batch:
            batch.add(member.si("shared"))
    during["shared"] = lambda: (batches[0].job.revoke(), add("shared", "child"))
    local.drain()
    assert batches[1].job.get()["succeeded"] == 2


def test_a_member_that_is_retried_while_its_open_batch_is_retried_is_counted_once(local):
    def play(point, failing, waiting):
        during[failing] = lambda: 1 / 0
        with Batch() as batch:
            batch.add([member.si(failing), member.si(waiting).set(countdown=1000)])
        local.drain()
        with rival_at(local.engine.store, point, next(batch.job.members("FAILURE")).retry) as rival:
            batch.job.retry()
        assert batch.job.status["failed"] == 0
        return rival

    at_every_point(local, play)
