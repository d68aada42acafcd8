"""Actions say what they will do, and report what they did."""

import pytest
from celery.exceptions import NotRegistered

from celery_idem import chain, find_jobs, group, workflow
from celery_idem.ops import actions, details

from ..api.test_queries import hopeless, limited
from ..support import ledger
from ..support.orders import order, pay, reserve, ship
from ..support.tasks import broken, echo

pytestmark = pytest.mark.stores("memory")


@workflow
def buy(order_id):
    order(order_id).delay().get()


def offers(local, job):
    return actions.offers(local.engine, local.engine.read(job.id))


def test_a_flow_with_an_unknown_step_leads_to_that_step(local, cli):
    local.crash(pay)
    flow = chain(chain(pay.si(1), echo.si(1)), ship.si(1)).delay()
    local.drain()
    (step,) = find_jobs(pay)
    assert details.details(local.engine, flow.id)[1].failed_step.id == step.id
    assert offers(local, flow) == ["revoke", "forget"]
    for action in ("resolve", "retry"):
        assert f"order.pay[{step.id}]" in cli(action, flow.id, "-y", status=1)
        assert "act on that step" in cli(action, "--task=celery_idem.chain", "-y")
    assert flow.state == "FAILURE"
    assert "Resolved 1 job. 1 job will run" in cli("resolve", step.id, "-y")
    local.drain()
    assert ledger.values("shipped") == [1]


@pytest.mark.parametrize("picked", ["flow", "step", "filter"])
def test_a_retry_that_would_charge_a_refunded_order_asks_and_names_the_steps(local, cli, picked):
    flow = order(1).delay()
    local.drain()
    (step,) = find_jobs(reserve)
    target = {"flow": flow.id, "step": step.id, "filter": "--task=order.reserve"}[picked]
    question = cli("retry", target, input="n\n", status=1)
    assert "Will run now: 1\n  order.pay(order_id=1, note='for Ann'): it was undone" in question
    assert "Will run after that: 2\n  order.reserve(order_id=1)\n  order.ship(order_id=1)" in question
    assert (flow.state, local.drain()) == ("FAILURE", 0)
    assert "Retried 1 job. 1 job will run, and 2 more after that." in cli("retry", target, input="y\n")


def test_a_retry_names_the_revoked_member_and_counts_what_runs(local, cli):
    flow = group(*(broken.si(n) for n in range(14)), ship.si(1), echo.si(1)).delay()
    find_jobs(ship).revoke()
    local.drain()
    output = cli("retry", flow.id, input="y\n")
    assert "Will run now: 15 (1: it was revoked)\n  order.ship(order_id=1): it was revoked" in output
    assert output.endswith("Retried 1 job. 15 jobs will run.\n")


def test_a_plain_retry_does_not_ask_and_says_if_its_task_is_paused(local, cli):
    job = broken.delay(1)
    local.drain()
    broken.pause()
    assert cli("retry", job.id) == f"Retried 1 job. {broken.name} is paused, so its jobs wait until it is resumed.\n"


def test_resolving_says_whether_the_flow_goes_on(local, cli):
    undone, plain = order(1).delay(), chain(reserve.si(2), ship.si(2)).delay()
    local.drain()
    (step,) = find_jobs(reserve, arguments={"order_id": 1})
    output = cli("resolve", step.id, input="y\n")
    assert output.count(f"[{undone.id}] stays failed: it has undone its earlier steps") == 2  # Before and after.
    assert undone.state == "FAILURE"
    output = cli("resolve", plain.id, input="y\n")
    assert "Will never run: 2\n  order.reserve(order_id=2)\n  order.ship(order_id=2)" in output


def test_an_action_by_filter_gives_the_reason_for_each_job_that_it_leaves(local, cli):
    local.crash(pay)
    pay.delay(1), echo.delay(1), echo.delay(2)
    local.drain()
    output = cli("retry", "--task=*", "-y")
    assert output.startswith("Retried 0 jobs.")
    assert "Left 1 job alone: the outcome is unknown" in output
    assert "Left 2 jobs alone: nothing to retry in the state SUCCESS" in output
    assert "No job matches" in cli("retry", "--state=RETRY", "-y")


def test_a_waiting_job_offers_what_would_start_it(local):
    backing_off = hopeless.delay(1)
    local.drain()
    later, ready = echo.apply_async([1], countdown=99), ship.delay(1)
    *holders, held = [limited.delay(n) for n in range(4)]
    stops = ["resolve", "revoke", "forget"]
    assert [offers(local, job) for job in (backing_off, later, ready, held)] == [["run", *stops]] * 2 + [stops] * 2
    assert {job.id for job in details.details(local.engine, held.id)[1].waits_for} == {job.id for job in holders}
    echo.pause()
    assert offers(local, later) == ["resume", *stops]


def test_a_process_that_lacks_the_next_task_can_still_say_what_follows(local, cli, monkeypatch):
    chain(reserve.si(1), echo.s()).delay()
    local.drain()
    (step,) = find_jobs(reserve)

    def unknown(*_):
        raise NotRegistered(echo.name)

    monkeypatch.setattr(local.engine, "world", local.engine.world._replace(bind=unknown))
    assert f"Will run after that: 1\n  {echo.name}()" in cli("resolve", step.id, input="y\n")


def test_one_refunded_order_behind_pages_of_plain_failures_is_named_and_counted_once(local, cli, monkeypatch):
    monkeypatch.setattr(actions, "PAGE", 1)
    order(0).delay()
    local.drain()
    reserve.delay_many((n,) for n in range(1, 21))
    local.drain()
    question = cli("retry", "--state=FAILURE", input="n\n", status=1)
    assert "Will run now: 21 (1: it was undone)\n  order.pay(order_id=0" in question
    assert "Will run after that: 2\n" in question


def test_a_workflows_retry_names_the_refunded_step_of_its_chain(local, cli):
    flow = buy.delay(1)
    local.drain()
    assert "order.pay(order_id=1, note='for Ann'): it was undone" in cli("retry", flow.id, input="y\n")
    local.drain()
    assert ledger.values("paid") == [1, 1]
