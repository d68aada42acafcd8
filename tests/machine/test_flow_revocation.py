"""What revoking a flow does to its members, and how a revoked flow is taken up again."""

import pytest

from celery_idem import Batch, chain, find_jobs, group, idempotent_task, step

from ..support import ledger
from ..support.faults import DAY, assert_consistent, rival_at
from ..support.tasks import broken, callback, echo
from .flow_tasks import brief, constant, opens_batch, pay, ran
from .test_states import begin, sync

local_stores = pytest.mark.stores("memory", "redis", "postgres")


@local_stores
def test_revoking_a_flow_revokes_the_members_that_nobody_else_wants(local):
    members = group(echo.si("mine"), chain(echo.si("nested")), echo.si("sent"), echo.si("awaited"))
    job = chain(members, callback.s(), on_failure=callback.s("alert")).delay()
    sent, other = echo.delay("sent"), group(echo.si("awaited")).delay()
    assert job.revoke()
    assert (local.drain(), job.state, sent.get(), other.get()) == (2, "REVOKED", "sent", ["awaited"])
    assert job.retry()
    assert (local.drain(), job.get()) == (3, ["mine", "nested", "sent", "awaited"])
    assert not ledger.read("alert")


@local_stores
def test_revoking_a_flow_calls_off_the_next_run_that_only_it_asked_for(local):
    end = begin(local, sync.delay("s"))
    chain(sync.si("s")).delay().revoke()
    end()
    assert local.drain() == 0


@local_stores
@pytest.mark.parametrize("resend", [False, True])
def test_a_revoked_inner_flow_is_resumed_where_it_stood_after_its_ttl(site, local, resend):
    echo.pause()
    flow = chain(chain(brief.si("charge"), echo.si("ship")), constant.si("end"))
    job = flow.delay()
    local.drain()
    next(job.members()).revoke()
    echo.resume()
    local.advance(30 * DAY)
    local.drain()
    flow.delay() if resend else job.retry()
    local.drain()
    assert (job.state, ran()) == ("SUCCESS", [("brief", "charge"), ("echo", "ship")])
    assert_consistent(local.engine.store)


@local_stores
@pytest.mark.parametrize("other", ["sent", "called"])
def test_revoking_a_flow_spares_the_batch_of_a_step_that_someone_else_asked_for(local, other):
    broken.pause()
    opens_batch.delay("row") if other == "sent" else opens_batch("row")
    job = chain(opens_batch.si("row"), echo.si("end")).delay()
    local.drain()
    job.revoke()
    broken.resume()
    local.drain()
    assert (job.state, ran()) == ("REVOKED", [("opened", "row"), ("broken", "row")])


@idempotent_task
def revoked_while_it_adds(flow):
    with Batch() as batch:
        batch.add(echo.si("row"))
        next(iter(find_jobs(task=f"celery_idem.{flow}"))).revoke()


@local_stores
@pytest.mark.parametrize("flow", [chain, group])
def test_revoking_a_flow_reaches_the_batch_of_a_step_that_is_still_running(local, flow):
    job = flow(revoked_while_it_adds.si(flow.__name__)).delay()
    local.drain()
    assert (job.state, ran()) == ("REVOKED", [])


@local_stores
@pytest.mark.parametrize("kind", [chain, group])
def test_sending_a_flow_again_runs_a_member_that_expired_but_not_one_that_was_revoked(local, kind):
    flow = kind(echo.si("expired").set(expires=5), echo.si("revoked"))
    echo.delay("revoked").revoke()
    flow.delay()
    local.advance(10)
    local.drain()
    job = flow.delay()
    local.drain()
    assert (job.state, ran()) == ("FAILURE", [("echo", "expired")])


@local_stores
@pytest.mark.parametrize("point", range(8))
def test_two_flows_that_are_revoked_at_once_revoke_the_failed_member_that_they_share(local, point):
    one, other = (group(broken.si("shared"), echo.si(number)).delay() for number in range(2))
    local.drain()
    with rival_at(local.engine.store, point, other.revoke):
        one.revoke()
    other.revoke()
    assert find_jobs(state="FAILURE").count() == 0


@local_stores
def test_a_revoked_step_keeps_its_undo_when_its_flow_is_sent_again(local):
    for card in ("first", "second"):
        job = chain(step(pay.si(1, card), undo=callback.si(card, "refund")), broken.si("ship")).delay()
        next(job.members()).revoke()
    next(job.members()).retry()
    local.drain()
    assert ledger.values("pay") == ledger.values("refund") == ["first"]
