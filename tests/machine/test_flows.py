"""Chains, groups and chords: their order, results, failures, identity and revocation."""

import celery
import pytest
import redis

from celery_idem import (
    PER_CALL,
    Batch,
    Deadlock,
    IdempotentTask,
    RetryPolicy,
    chain,
    chord,
    find_jobs,
    get_job,
    group,
    idempotent_task,
    step,
)
from celery_idem.model.stored import encode

from ..support import ledger, servers
from ..support.faults import DAY, assert_consistent, intercepted, records, rival_at
from ..support.ledger import until
from ..support.tasks import add, blocked, broken, callback, echo, flaky
from .test_states import begin, sync

local_stores = pytest.mark.stores("memory", "redis", "postgres")


@idempotent_task(ttl=60)
def brief(name):
    ledger.note("brief", name)
    return name


@idempotent_task
def constant(name):
    return 0


@idempotent_task(key=PER_CALL)
def each_time(name):
    ledger.note("each time", name)


@idempotent_task(bind=True)
def becomes(self, me, other):
    raise self.replace(chain(becomes.si(other, me)))


@idempotent_task(bind=True, ttl=0)
def becomes_itself(self, name):
    raise self.replace(chain(echo.si(name), becomes_itself.si(name)))


@idempotent_task(bind=True)
def becomes_its_caller(self, name):
    raise self.replace(chain(calls_back.si(name)))


@idempotent_task(retry=RetryPolicy(attempts=1))
def calls_back(name):
    return becomes_its_caller(name)


@idempotent_task(bind=True)
def descend(self, depth):
    raise self.replace(descend.si(depth - 1) if depth else broken.si("bottom"))


@idempotent_task(ttl=60)
def opens_batch(name):
    ledger.note("opened", name)
    with Batch() as batch:
        batch.add(broken.si(name))


@celery.shared_task
def plain():
    pass


def ran():
    return [(entry.what, entry.value) for entry in ledger.read()]


def test_flows_nest_and_pass_results_on(local):
    job = chain(add.s(1, 2), group(add.s(10), chain(add.s(20), add.s(1)), echo.si("si")), callback.s()).delay()
    local.drain()
    assert job.get() == [13, 24, "si"]
    assert job.status == {"id": job.id, "total": 3, "succeeded": 3, "failed": 0, "cancelled": 0, "closed": True}


@local_stores
def test_an_empty_group_succeeds_and_its_callback_runs_once(local):
    jobs = [group().delay(), chord([], callback.s()).delay(), chord([], callback.s()).delay()]
    local.drain()
    assert [job.get() for job in jobs] == [[]] * 3
    assert ran() == [("callback", [])]


@local_stores
def test_celerys_canvases_are_members_like_any_other(local):
    inner = celery.chord([add.s(1), add.s(2)], callback.s())
    job = chain(add.s(1, 1) | add.s(1), inner, celery.group(echo.s(), echo.si(0))).delay()
    local.drain()
    assert job.get() == [[4, 5], 0]


@pytest.mark.stores("memory")
def test_a_plain_task_or_too_deep_a_flow_is_refused_before_anything_is_sent(local):
    with pytest.raises(TypeError, match="plain"):
        chain(echo.si(1), group(echo.si(2), plain.si())).delay()
    flow = echo.si(1)
    for depth in range(100):
        flow = (chain, group)[depth % 2]([flow])
    with pytest.raises(ValueError, match="100"):
        chain(flow).delay()
    assert records(local.engine.store) == {}
    job = flow.delay()
    local.drain()
    assert str(job.get()) == "[" * 50 + "1" + "]" * 50


@local_stores
def test_a_finished_step_is_skipped_and_one_in_progress_is_awaited(local):
    add(1, 2)
    end = begin(local, echo.delay(3))
    job = chain(add.s(1, 2), echo.s(), callback.s()).delay()
    assert (local.drain(), job.state) == (0, "STARTED")
    end()
    assert (local.drain(), job.get()) == (1, "elsewhere")


@local_stores
def test_with_ttl_0_the_next_run_is_awaited(local):
    end = begin(local, sync.delay("s"))
    job = chain(sync.si("s"), callback.s()).delay()
    end()
    assert (local.drain(), job.get()) == (2, "s")


@local_stores
def test_a_failure_stops_its_chain_but_no_sibling_and_on_failure_runs_once(local):
    flow = chord([chain(broken.si("a"), echo.si("b")), echo.si("c")], callback.s(), on_failure=callback.s("alert"))
    job = flow.delay()
    local.drain()
    flow.delay()
    local.drain()
    assert (job.state, repr(job.result)) == ("FAILURE", "ValueError('a')")
    assert (ledger.values("echo"), ledger.values("callback"), ledger.values("broken")) == (["c"], [], ["a", "a"])
    assert [(status["id"], status["failed"]) for status in ledger.values("alert")] == [(job.id, 1)]


@local_stores
def test_a_group_fails_only_once_all_its_members_have_ended(local):
    job = group(broken.si("a"), echo.si("late").set(countdown=100)).delay()
    local.drain()
    assert job.state == "STARTED"
    local.advance(101)
    local.drain()
    assert (job.state, [member.state for member in job.members()]) == ("FAILURE", ["FAILURE", "SUCCESS"])


@local_stores
@pytest.mark.parametrize("how", ["retry the step", "retry the flow", "send the flow", "send the step"])
def test_a_flow_resumes_at_the_failed_step_even_after_a_month(local, how):
    flow = chain(brief.si("charge"), group(brief.si("sibling"), chain(broken.si("x"))), callback.s())
    job = flow.delay()
    local.drain()
    local.advance(30 * DAY)
    local.drain()
    ledger.set_flag("mended")
    step = get_job(ledger.read("broken")[0].id)
    {"retry the step": step.retry, "retry the flow": job.retry, "send the flow": flow.delay}.get(
        how, lambda: broken.delay("x")
    )()
    assert job.state == "STARTED"
    assert (local.drain(), job.get()) == (2, ["sibling", "x"])
    assert ledger.values("brief") == ["charge", "sibling"]


@local_stores
def test_a_step_whose_batch_failed_does_not_run_again_when_its_chain_is_resumed(local):
    job = chain(opens_batch.si("x"), echo.si("end")).delay()
    local.drain()
    local.advance(30 * DAY)
    local.drain()
    ledger.set_flag("mended")
    job.retry()
    local.drain()
    assert (job.get(), ledger.values("opened")) == ("end", ["x"])


@pytest.mark.stores("memory")
def test_a_retry_at_the_bottom_of_very_many_replacements_resumes_them_all(local):
    job = descend.delay(1100)
    local.drain()
    assert job.state == "FAILURE"
    ledger.set_flag("mended")
    broken.delay("bottom")
    local.drain()
    assert job.get() == "bottom"


@local_stores
def test_a_flow_that_was_resolved_stays_done_when_its_failed_step_runs_again(local):
    job = chain(broken.si("x"), echo.si("rest")).delay()
    local.drain()
    job.resolve("by hand")
    ledger.set_flag("mended")
    broken.delay("x")
    assert (local.drain(), job.get()) == (1, "by hand")


@local_stores
def test_a_callback_is_keyed_by_its_group_and_not_by_equal_results(local):
    for name in ("first", "second", "first"):
        chord([constant.si(name)], callback.s()).delay()
        group(broken.si(name), on_failure=callback.s("alert")).delay()
        local.drain()
    assert ledger.values("callback") == [[0], [0]]
    assert len(ledger.read("alert")) == 2


@local_stores
def test_a_flow_sent_twice_is_one_flow_exactly_when_each_step_would_be_one_job(local):
    def is_one(*steps):
        first, second = chain(*steps).delay(), chain(*steps).delay()
        assert (first == second) == second.duplicate
        return second.duplicate

    assert is_one(echo.si(1), group(add.s(1), add.s(y=2)))
    assert not is_one(echo.si(1), each_time.si("a"))
    assert not is_one(echo.si(1), group(sync.si("a")))
    assert chain(add.si(1, 2)).delay() == chain(add.si(y=2, x=1)).delay() != group(add.si(1, 2)).delay()
    local.drain()
    assert (ledger.values("echo"), ledger.values("each time")) == ([1], ["a", "a"])


@local_stores
def test_a_flow_is_remembered_as_long_as_its_shortest_lived_step(local):
    flow = chain(echo.si(1), brief.si("b"))
    flow.delay()
    local.drain()
    assert flow.delay().duplicate
    local.advance(61)
    assert not flow.delay().duplicate
    local.drain()
    assert ran() == [("echo", 1), ("brief", "b"), ("brief", "b")]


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
def test_jobs_that_would_wait_for_each_other_fail_visibly(local):
    jobs = [becomes.delay("a", "b"), becomes.delay("b", "a"), becomes_itself.delay("c"), becomes_its_caller.delay("d")]
    local.drain()
    assert [(job.state, type(job.result)) for job in jobs] == [("FAILURE", Deadlock)] * 4


@local_stores
def test_a_group_ends_whenever_its_last_two_members_overtake_each_other(local):
    for point in range(20):
        job = chord([echo.si(f"a{point}"), echo.si(f"b{point}")], callback.s()).delay()
        first, second = (begin(local, member) for member in next(job.members()).members())
        with rival_at(local.engine.store, point, second) as overtaken:
            first()
        if not overtaken:
            break
        assert_consistent(local.engine.store)
        assert (local.drain(), job.state) == (1, "SUCCESS")
    assert 2 <= point < 19


@pytest.mark.stores("memory")
def test_a_chain_of_5000_steps_costs_bytes_and_commits_in_proportion(local):
    def cost(length):
        sizes = []

        def measured(real, change):
            sizes.append(len(encode(change)))
            return real(change)

        with intercepted(local.engine.store, "commit", measured):
            job = chain(constant.si(f"{length:04}-{n:04}") for n in range(length)).delay()
            assert (local.drain(), job.get()) == (length, 0)
        return len(sizes), sum(sizes)

    for short, long in zip(cost(500), cost(5000), strict=True):
        assert 9 < long / short < 10.5


def test_flows_keep_their_order_on_workers_when_every_message_is_doubled(site):
    site.configure({"lease": 20}, imports=[__name__])
    double = """
from celery_idem.compat.publishing import Publisher
publish = Publisher.publish
Publisher.publish = lambda *args: (publish(*args), publish(*args))
app.worker_main(["worker", "--concurrency=3", "--without-mingle", "--without-gossip"])
"""
    three = chord([echo.si(1), echo.si(2), blocked.si("go")], callback.s()).delay()
    retried = chain(flaky.si("first", 2), callback.s("second")).delay()
    chords = [chord([add.si(n, 1), add.si(n, 2)], callback.s(f"inner {n}")) for n in (10, 20)]
    nested = chord(chords, callback.s("outer")).delay()
    site.engine.waker.flush()
    servers.need("redis")
    with redis.Redis.from_url(servers.URLS["redis"]) as broker:
        queue = f"{site.name}:celery"
        broker.rpush(queue, *until(lambda: broker.lrange(queue, 0, -1)))
    site.python(double)

    assert nested.get(60) == [[11, 12], [21, 22]]
    assert retried.get(60) == "first"
    until(lambda: three.state == "STARTED" and len(ledger.read("echo")) == 2 and ledger.read("blocked"))
    assert not ledger.read("callback")
    ledger.set_flag("go")
    assert three.get(60) == [1, 2, "go"]
    order = [entry.what for entry in ledger.read()]
    assert [what for what in order if what in ("flaky", "second")] == ["flaky"] * 3 + ["second"]
    assert [what for what in order if what in ("unblocked", "callback")] == ["unblocked", "callback"]
    assert (order.count("echo"), order.count("add"), order.count("outer")) == (2, 4, 1)


@idempotent_task(key="order_id", retry=RetryPolicy(attempts=1))
def pay(order_id, card):
    ledger.note("pay", card)
    if card == "expired":
        raise ValueError(card)


@local_stores
@pytest.mark.parametrize("padding", [0, 60])
@pytest.mark.parametrize("shape", [chain, group, lambda *steps: chain(group(chain(steps)))])
def test_a_flow_that_is_sent_again_revives_its_step_with_the_new_arguments(local, shape, padding):
    for card in ("expired", "new"):
        job = shape(pay.si(1, card), *map(echo.si, range(padding))).delay()
        local.drain()
    assert (ledger.values("pay"), job.state) == (["expired", "new"], "SUCCESS")


@local_stores
def test_an_undo_fits_the_call_that_ran_however_its_flow_is_sent_again(local):
    def send(card):
        chain(step(pay.si(1, card), undo=callback.si(card, "refund")), broken.si("ship")).delay()
        local.drain()

    send("expired")
    send("first")
    callback.pause()
    send("second")
    send("third")  # While the second is being undone.
    callback.resume()
    local.drain()
    assert ledger.values("pay")[1:] == ledger.values("refund") == ["first", "second", "third"]


@local_stores
@pytest.mark.parametrize("shape", [chain, group])
def test_a_failed_flow_that_is_sent_with_a_countdown_waits_for_it(local, shape):
    flow = shape(broken.si("a"), echo.si("b"))
    flow.delay()
    local.drain()
    ledger.set_flag("mended")
    job = flow.apply_async(countdown=DAY)
    local.drain()
    assert (job.state, ledger.values("broken")) == ("PENDING", ["a"])
    local.advance(DAY)
    local.drain()
    assert (job.state, ledger.values("broken")) == ("SUCCESS", ["a", "a"])


@local_stores
def test_an_empty_chain_passes_the_result_before_it_on(local):
    jobs = [chain(echo.si(number), chain([]), add.s(10)).delay() for number in (1, 2)]
    local.drain()
    assert [job.result for job in jobs] == [11, 12]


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


@idempotent_task(bind=True, ttl=0, retry=RetryPolicy(attempts=1))
def hands_on(self, how):
    ledger.note("hands on", how)
    if how == "replace":
        raise self.replace(broken.si("part"))
    with Batch() as batch:
        batch.add(echo.si(len(ledger.read("hands on"))))
    if not ledger.flag("mended"):
        raise ValueError(how)


@local_stores
@pytest.mark.parametrize("how", ["replace", "batch"])
def test_a_change_after_a_failure_runs_a_job_afresh_that_had_handed_work_on(local, how):
    job = chain(hands_on.si(how), constant.si("end")).delay()
    local.drain()
    ledger.set_flag("mended")
    hands_on.delay(how)
    local.drain()
    first, second = ledger.read("hands on")
    assert (job.state, first.key) == ("SUCCESS", second.key)


@local_stores
def test_a_change_during_a_replacement_that_fails_causes_one_more_run(local):
    broken.pause()
    hands_on.delay("replace")
    local.drain()
    hands_on.delay("replace")
    broken.resume()
    local.drain()
    assert len(ledger.read("hands on")) == 2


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


def test_a_step_is_not_repeated_when_the_large_result_that_it_takes_is_its_own(site, local):
    @site.app.task(base=IdempotentTask, shared=False, key="month")
    def report(*earlier, month):
        ledger.note("report", month)
        return "x" * 3000

    @site.app.task(base=IdempotentTask, shared=False, bind=True)
    def latest_report(self, month):
        return self.replace(report.si(month=month))

    # So many wait that the last is told in a commit of its own, which has not read the report's run.
    for number in range(10):
        chain(latest_report.si(1), echo.si(number)).delay()
    job = chain(latest_report.si(1), report.s(month=1)).delay()
    local.drain()
    assert (job.state, ledger.values("report")) == ("SUCCESS", [1])
