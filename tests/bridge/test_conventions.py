"""What Celery's users count on in a request, a result and an error, and the differences that raise."""

from datetime import datetime, timedelta, timezone

import celery
import pytest
from celery import Task, signals
from celery.canvas import StampingVisitor
from celery.exceptions import Reject, TaskRevokedError
from celery.result import GroupResult, ResultSet

from celery_idem import PER_CALL, ConfigError, FlowError, RetryPolicy, chain, get_job, idempotent_task

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import blocked, echo
from .test_celery_canvas import deploy, each, plain

in_memory = pytest.mark.stores("memory")
ONCE = RetryPolicy(attempts=1)


@idempotent_task(key=PER_CALL, bind=True)
def look(self, *names):
    return [getattr(self.request, name) for name in names]


@idempotent_task(key=PER_CALL, bind=True)
def nested(self, depth):
    return self.replace(nested.si(depth - 1)) if depth else self.request.replaced_task_nesting


@idempotent_task(key=PER_CALL)
def sender():
    return look.delay("root_id", "parent_id")


@idempotent_task(bind=True)
def stop(self, name):
    ledger.note("stop")
    self.request.chain = None


@idempotent_task(key=PER_CALL)
def errback(request, error, traceback):
    ledger.note("errback", [request.id, repr(error)])


@pytest.fixture
def define(site):
    return lambda **options: idempotent_task(app=site.app, shared=False, **options)


@in_memory
def test_the_request_has_the_times_and_options_of_the_send(local):
    eta = datetime.now(timezone.utc).replace(microsecond=0) + timedelta(hours=1)
    options = {"eta": eta, "expires": eta + timedelta(hours=1), "MessageGroupId": "g", "headers": {"a": 1}}
    jobs = [look.apply_async(["eta", "expires", "properties", "headers"], **options, task_id=id) for id in (None, "x")]
    local.advance(3601)
    local.drain()
    times = [options["eta"].isoformat(), options["expires"].isoformat()]
    for job in jobs:
        assert job.get() == [*times, {"correlation_id": job.id, "MessageGroupId": "g"}, {"a": 1}]


@in_memory
def test_the_request_has_the_ids_that_its_sender_knows(local):
    ids = look.si("id", "root_id", "parent_id")
    named, parent, deep = ids.apply_async(task_id="sync-42"), sender.delay(), nested.delay(2)
    last, flow = celery.chain(each.si(1), plain.si(2), ids.clone()).delay(), chain(each.si(1), ids.clone()).delay()
    local.drain()
    assert (named.get(), deep.get(), flow.get()[1:]) == (["sync-42", "sync-42", None], 2, [flow.id, flow.id])
    assert get_job(last.id).get() == [last.id, last.parent.parent.id, last.parent.id]
    [(child, _), _] = parent.get()
    assert get_job(child).get() == [parent.id, parent.id]


@in_memory
def test_a_requeued_job_is_redelivered(local, define):
    @define(bind=True)
    def shy(self):
        if not self.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)

    job = shy.delay()
    local.drain()
    local.advance(2)
    assert (local.drain(), job.state) == (1, "SUCCESS")


@in_memory
def test_a_body_that_empties_its_chain_stops_it_also_when_it_is_skipped(local):
    for _ in range(2):
        celery.chain(stop.si("a"), plain.si("never")).delay()
        local.drain()
    assert (len(ledger.read("stop")), ledger.values("plain")) == (1, [])

    flow = chain(stop.si("b"), echo.si("never")).delay()
    local.drain()
    with pytest.raises(FlowError, match="Raise Ignore"):
        flow.get()


@in_memory
def test_an_errback_gets_the_request_and_the_error(local, define):
    @define(key=PER_CALL, retry=ONCE)
    def fails():
        return 1 / 0

    job = fails.apply_async(link_error=errback.s())
    local.drain()
    assert ledger.values("errback") == [[job.id, "ZeroDivisionError('division by zero')"]]


@in_memory
@pytest.mark.parametrize("key", [None, PER_CALL])
def test_a_retry_in_on_failure_runs_the_job_again_and_is_counted(local, define, key):
    class Again(Task):
        def on_failure(self, error, *_):
            if self.request.retries < 2:
                self.retry(exc=error, countdown=0, throw=False, headers={"again": True})

    @define(key=key, base=Again, bind=True, retry=ONCE)
    def fails(self, order):
        ledger.note("fails", [self.request.retries, self.request.headers])
        raise KeyError(order)

    job = fails.delay(1)
    local.drain()
    assert (job.state, ledger.values("fails")) == ("FAILURE", [[0, {}], [1, {"again": True}], [2, {"again": True}]])


@in_memory
def test_a_revoked_job_raises_celerys_error(local):
    job = each.delay(1)
    job.revoke()
    with pytest.raises(TaskRevokedError):
        job.get()


@in_memory
def test_an_ignored_result_is_not_waited_for_and_is_kept_only_where_it_is_needed(local):
    ignored, keyed = each.apply_async([1], ignore_result=True), echo.apply_async([2], ignore_result=True)
    flow = chain(each.si(3).set(ignore_result=True), echo.s()).delay()
    assert (ignored.ignored, ignored.get(), keyed.get()) == (True, None, None)
    local.drain()
    assert (ignored.state, ignored.result, echo(2), flow.get()) == ("SUCCESS", None, 2, 3)


@in_memory
def test_the_setting_for_ignoring_results_leaves_keyed_jobs_alone(local):
    local.configure(task_ignore_result=True)
    each.ignore_result = echo.ignore_result = True
    assert (each.delay(1).ignored, echo.delay(1).ignored) == (True, False)


@in_memory
def test_what_cannot_work_as_in_celery_raises_and_names_the_remedy(local, define):
    def nothing(): ...

    flow = chain(each.si(1))
    for method, remedy in ("link", "callback"), ("on_error", "on_failure="), ("freeze", "idempotency_key="):
        with pytest.raises(TypeError, match=remedy):
            getattr(flow, method)(plain.s())
    for option in "Strategy", "Request":
        with pytest.raises(ConfigError, match=f"has a {option} of its own"):
            define(name=option, **{option: "project:Own"})(nothing).delay()
    with pytest.raises(ValueError, match="soft_time_limit must be less than or equal to time_limit"):
        define(name="limits", soft_time_limit=2, time_limit=1)(nothing).delay()


@in_memory
def test_the_result_backend_hears_of_jobs_that_end_outside_a_worker_and_of_children(local, site):
    local.configure(result_backend="cache+memory://")
    replaced, parent, revoked, resolved, called = nested.delay(1), sender.delay(), *map(echo.delay, (1, 2, 3))
    revoked.revoke(), resolved.resolve("by hand"), echo(3), echo(4)
    local.drain()
    result = site.app.AsyncResult
    assert [result(job.id).get() for job in (replaced, resolved, called)] == [1, "by hand", 3]
    with pytest.raises(TaskRevokedError):
        result(revoked.id).get()
    assert [child.get() for child in result(parent.id).children] == [[parent.id, parent.id]]
    assert result(echo.delay(4).id).state == "PENDING"  # As in Celery, a direct call costs no write.


@in_memory
def test_task_received_is_sent_for_each_job(local):
    def received(request, **_):
        ledger.write("received", [request.id, request.name, request.args])

    signals.task_received.connect(received)
    job = each.delay(1)
    local.drain()
    signals.task_received.disconnect(received)
    assert ledger.values("received") == [[job.id, each.name, [1]]]


@idempotent_task(key=PER_CALL, bind=True)
def add_members(self):
    self.add_to_chord(each.s("added"))
    return "own"


class Campaign(StampingVisitor):
    def on_signature(self, sig, **headers):
        return {"campaign": sig.args[0]}


@pytest.mark.stores("redis")
def test_jobs_take_part_in_saved_groups_growing_chords_and_revocation_by_stamps(site):
    deploy(site)
    site.configure(imports=[__name__])
    site.worker()
    slow = blocked.delay("go")
    GroupResult("saved", [each.delay(1), echo.delay(2)], app=site.app).save()
    assert GroupResult.restore("saved", app=site.app).get(30) == [1, 2]
    mixed = ResultSet([plain.delay(3), slow, echo.delay(2)])
    assert mixed.get(30, on_interval=lambda: ledger.set_flag("go")) == [3, "go", 2]

    assert sorted(celery.chord([add_members.s()], plain.s()).delay().get(30)) == ["added", "own"]

    site.app.control.broadcast("revoke_by_stamped_headers", {"headers": {"campaign": "old"}}, reply=True, limit=1)
    old, new = each.s("old"), each.s("new")
    old.stamp(Campaign()), new.stamp(Campaign())
    revoked, spared = old.delay(), new.delay()
    until(revoked.ready)
    assert (revoked.state, spared.get(30), "old" in ledger.values("each")) == ("REVOKED", "new", False)
