"""What a workflow's calls do: steps, work side by side, sleeps and remembered values."""

import random
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
from celery.exceptions import TimeoutError

from celery_idem import Batch, Event, RetryPolicy, chain, current_job, group, idempotent_task, remember, sleep, workflow

from ..support import ledger
from ..support.faults import DAY, assert_consistent, assert_empties
from ..support.tasks import add, callback, echo
from ..support.workflows import charge, collect, notify, paid, ran, script, scripted, ship, start, step

memory = pytest.mark.stores("memory")
sync, brief, urgent = step("sync", ttl=0), step("brief", ttl=60), step("urgent", queue="critical")


def pass_days(local, days):
    for _ in range(days):
        local.drain()
        local.advance(DAY + 1)
    local.drain()


def test_dunning_goes_through_every_round_and_leaves_nothing_behind(local, site):
    ledger.set_flag("break-charge")
    unpaid, late = collect.delay(1), collect.delay(2)
    pass_days(local, 2)
    paid.publish(invoice_id=2, cents=900)
    pass_days(local, 7)
    assert (unpaid.get(), late.get()) == ("suspended", "paid")
    assert [entry.what for entry in ledger.read() if entry.value == 1] == [*["charge", "remind"] * 3, "suspend"]
    assert [entry.what for entry in ledger.read() if entry.value == 2] == ["charge", "remind"]
    assert [job.state for job in late.members()] == ["FAILURE", "SUCCESS"]
    assert_consistent(local.engine.store)
    assert_empties(site, local)


@memory
def test_a_step_keeps_its_queue_its_retries_and_its_key(local):
    @idempotent_task(retry=RetryPolicy(wait=60), name="tests.workflows.wobbly")
    def wobbly():
        if ledger.note("wobbly") == 1:
            raise ConnectionError
        return "done"

    earlier = charge.delay(7)
    local.drain()
    job = start(lambda: [charge(7), urgent(8), wobbly()])
    pass_days(local, 1)
    assert job.get() == [7, 8, "done"]
    assert [(entry.what, entry.queue) for entry in ledger.read()] == [
        ("charge", "celery"),
        ("urgent", "critical"),
        *[("wobbly", "celery")] * 2,
    ]
    first, second, _ = job.members()
    assert (first, second.parent) == (earlier, job)


@memory
def test_a_workflow_sent_twice_is_one(local):
    first, second = collect.delay(1), collect.delay("1")
    assert (first, second.duplicate, second.args) == (second, True, [1])


@memory
def test_outcomes_stay_with_the_workflow_after_the_steps_are_pruned(local):
    def main():
        results = brief("x" * 5000), brief(2)
        sleep(timedelta(days=30))
        return [len(results[0]), results[1]]

    job = start(main)
    pass_days(local, 31)
    assert (job.get(), ran()) == ([5000, 2], ["brief", "brief"])


@memory
def test_per_call_and_ttl_0_steps_run_each_time_and_only_once(local):
    def main():
        for _ in range(2):
            notify(1), sync(1), chain(sync.si(2), notify.si(2)).delay().get()

    job = start(main)
    local.drain()
    assert (job.state, ran()) == ("SUCCESS", ["notify", "sync", "sync", "notify"] * 2)


def test_a_diamond_runs_its_sides_at_once(local):
    def main():
        top = echo(1)
        left, right = add.delay(top, 1), group(add.si(top, 2), add.si(top, 3)).delay()
        return add(left.get(), sum(right.get()))

    job = start(main)
    local.drain()
    assert (job.get(), len(ledger.read())) == (9, 5)


@memory
def test_a_get_that_has_timed_out_stays_so_and_leaves_the_job_running(local):
    def main():
        slow = echo.apply_async(["slow"], countdown=100)
        try:
            return slow.get(timeout=10)
        except TimeoutError:
            notify("late")
        sleep(200)
        return ["after all", slow.get(timeout=10)]

    job = start(main)
    for _ in range(25):
        local.drain()
        local.advance(11)
    assert (job.get(), ran()) == (["after all", "slow"], ["notify", "echo"])


@memory
def test_a_job_that_nobody_waits_for_outlives_the_workflow(local):
    job = start(lambda: echo.apply_async([1], countdown=100).id)
    local.drain()
    assert (job.state, ran()) == ("SUCCESS", [])
    pass_days(local, 1)
    assert [entry.id for entry in ledger.read()] == [job.get()]


@memory
def test_a_batch_is_filled_once_even_with_a_step_inside_its_block(local):
    def main():
        with Batch(on_success=callback.s()) as batch:
            batch.add(notify.si(number) for number in echo([1, 1]))
            batch.add(charge.si(ship(3)))
        status = batch.job.get()
        sleep(timedelta(days=20))
        return status["succeeded"]

    job = start(main)
    pass_days(local, 21)
    assert (job.get(), sorted(ran())) == (3, ["callback", "charge", "echo", "notify", "notify", "ship"])


@memory
def test_a_sleep_ends_at_its_time_and_not_before(local):
    moment = datetime.now(timezone.utc) + timedelta(seconds=1000)
    job = start(lambda: [sleep(100), notify(1), sleep(moment), notify(2), sleep(-5)])
    for seconds, notices in ((0, 0), (99, 0), (2, 1), (890, 1), (20, 2)):
        local.advance(seconds)
        local.drain()
        assert len(ran()) == notices
    assert job.successful()


@memory
def test_a_remembered_value_is_the_same_on_every_pass(local):
    seen = []

    def main():
        seen.append([remember(random.random), remember(random.random), remember(lambda: (Decimal("1.5"),))])
        charge(seen[-1][0])
        remember(lambda: notify.delay(1).id)
        ship(1)
        remember(lambda: notify.delay(1).id)

    job = start(main)
    local.drain()
    assert job.successful() and len(seen) == 3
    assert seen[0] == seen[1] == seen[2] and seen[0][0] != seen[0][1]
    assert sorted(ran()) == ["charge", "notify", "notify", "ship"]


@memory
def test_an_error_of_remember_is_kept_only_if_the_workflow_went_on(local):
    answers = iter([OSError("first"), OSError("second"), "third"])

    def ask():
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    def main():
        try:
            remember(ask)
        except OSError as error:
            notify(str(error))
        return remember(ask)

    job = start(main)
    local.drain()
    assert str(job.result) == "second"
    job.retry()
    local.drain()
    assert (job.get(), ledger.values("notify")) == ("third", ["first"])


opened = Event("tests.workflows.opened")


@opened.subscribe
@workflow(key="number", queue="low")
def double(number, note=""):
    sleep(5)
    return add(number, number)


@memory
def test_a_workflow_can_be_a_step_a_member_and_a_subscriber(local):
    jobs = [
        chain(echo.si(1), double.s(), double.s()).delay(),
        group(double.si(5), double.si(6)).delay(),
        *opened.publish(7),
        start(lambda: double(8) + double.delay(9).get()),
    ]
    pass_days(local, 3)
    assert [job.get() for job in jobs] == [4, [10, 12], 14, 34]


@memory
def test_a_workflow_that_sends_itself_gets_a_next_run(local):
    def main():
        sleep(DAY)
        notify(current_job().id)
        if remember(lambda: len(ran())) < 3:
            scripted.delay("main")

    script["main"] = main
    scripted.delay("main")
    pass_days(local, 5)
    assert len(set(ledger.values("notify"))) == len(ran()) == 3


@memory
def test_headers_reach_every_step(local):
    @idempotent_task(bind=True, name="tests.workflows.header")
    def header(self, number):
        return self.request.headers["language"]

    job = start(lambda: [header(1), chain(header.si(2)).delay().get()], headers={"language": "de"})
    local.drain()
    assert job.get() == ["de", "de"]


@memory
def test_a_crash_of_a_step_or_of_the_workflow_repeats_nothing_else(local):
    job = start(lambda: [charge(1), ship(1)])
    local.crash(ship)
    local.crash(scripted)
    local.drain()
    assert (job.get(), ran()) == ([1, 1], ["charge", "ship", "ship"])


@pytest.mark.stores("memory", "postgres")
def test_eager_mode_waits_for_no_time_and_goes_on_when_an_event_comes(local):
    local.configure(task_always_eager=True)
    paid.publish(2)
    assert (collect.delay(1).get(), collect.delay(2).get()) == ("charged", "paid")
    assert start(lambda: [notify(number) for number in range(110)], "long").get() == list(range(110))
    job = start(lambda: [sleep(DAY), paid.wait(3), ship(3)])
    assert job.state == "STARTED"
    paid.publish(3, cents=5)
    assert job.get() == [None, {"invoice_id": 3, "cents": 5}, 3]
