"""The less travelled rules of the manual: rare keys, pickle, checks, Django's runner and rival relayers."""

import pickle
from datetime import timedelta
from threading import Barrier
from uuid import uuid4

import celery
import pytest
from celery.exceptions import TimeoutError as StillWaiting
from django.db import transaction
from playwright.sync_api import expect

import celery_idem
from celery_idem import (
    PER_CALL,
    BadArguments,
    Batch,
    IdemError,
    InProgress,
    RetryPolicy,
    Snooze,
    chain,
    chord,
    find_jobs,
    get_job,
    group,
    idempotent_task,
)
from celery_idem.bridge.native import adopt_message
from celery_idem.conf import Settings
from celery_idem.django.transactions import DjangoTransactions
from celery_idem.runtime.calls import BEAT

from ..django.test_dashboard import Admin, browser, press  # noqa: F401
from ..django.test_transactions import in_threads, outbox, sql
from ..machine.test_states import begin, once
from ..support import ledger
from ..support.faults import DAY
from ..support.tasks import add, broken, callback, echo
from ..testing.test_users_tests import run, with_auth

in_memory = pytest.mark.stores("memory")


@idempotent_task(key=("account", "month"))
def bill(account: int, note="", *, month="now"):
    return note


@idempotent_task(key=lambda: "the only one")
def keyed_tick():
    pass


@idempotent_task(ttl=0)
def merged_tick():
    pass


@idempotent_task(key=PER_CALL)
def each_call(number):
    ledger.note("each call", number)


@idempotent_task(ttl=None)
def for_ever(name):
    ledger.note("for ever")


@idempotent_task(retry=RetryPolicy(attempts=1))
def calls_directly(name):
    ledger.note("caller")
    return once(name)


@idempotent_task(on_crash="fail", retry=RetryPolicy(on=ConnectionError, wait=timedelta(0)))
def careful(name):
    raise ConnectionError if ledger.note("careful") == 1 else KeyError


@idempotent_task(autoretry_for=(KeyError,), retry_backoff=10, retry_backoff_max=15, retry_jitter=False)
def backs_off(name):
    raise KeyError


@idempotent_task(bind=True, time_limit=5)
def limits_of(self, name):
    return list(self.request.timelimit)


@idempotent_task(key="name")
def pickled(name, value):
    ledger.note("pickled")
    return value


class Witness:
    """Unpickling it leaves an entry in the ledger."""

    def __reduce__(self):
        return ledger.write, ("unpickled",)


@idempotent_task
def returns_witness(name):
    ledger.note("returned")
    return Witness()


@in_memory
def test_a_key_of_several_names_takes_all_of_them_and_nothing_else(local):
    first = bill.delay(1, "first")
    assert bill.delay(month="now", note="second", account="1") == first
    assert len({first, bill.delay(2), bill.delay(1, month="may"), bill.delay(1, month=None)}) == 4
    with pytest.raises(BadArguments, match="bill"):
        bill.delay(None, month="")
    local.drain()
    assert (first.get(), first.args, bill.delay(3, month="may").kwargs) == ("first", [1, "first"], {"month": "may"})


@in_memory
@pytest.mark.parametrize("headers", [None, {BEAT: True}], ids=["call", "beat"])
def test_with_a_key_or_ttl_0_ticks_and_calls_without_arguments_merge(local, headers):
    for task in (keyed_tick, merged_tick):
        assert [task.apply_async(headers=headers).duplicate for _ in range(2)] == [False, True]
    assert local.drain() == 2


@in_memory
def test_a_chord_is_the_chain_of_its_group_and_its_callback(local):
    members = [echo.si(1), echo.si(2)]
    assert chord(members, callback.s()).delay() == chain(group(members), callback.s()).delay()


@in_memory
def test_a_flow_is_joined_called_and_given_options_as_celerys_are(local):
    joined = (add.s(1) | group(add.s(1), add.s(2)) | callback.s()).delay(1)
    piped = (add.si(5, 5) | chain(add.s(1)) | add.s(1)).delay()
    called = chord([echo.si("a")])(callback.s())
    later = chain(echo.si("later")).set(countdown=100, queue="low").delay()
    with pytest.raises(TypeError, match="task_id"):
        chain(echo.si(1)).apply_async(task_id="mine")
    local.drain()
    assert (joined.get(), piped.get(), called.get(), later.state) == ([3, 4], 12, ["a"], "PENDING")
    local.advance(101)
    local.drain()
    assert (later.get(), ledger.read("echo")[-1].queue) == ("later", "low")


@in_memory
def test_a_failure_is_kept_for_180_days_and_a_success_without_a_ttl_for_ever(local):
    kept, failed = for_ever.delay("a"), broken.delay("a")
    for days, found in (0, {kept, failed}), (179, {kept, failed}), (2, {kept}), (10_000, {kept}):
        local.advance(days * DAY)
        local.drain()
        assert set(find_jobs()) == found
    assert for_ever.delay("a").duplicate


def test_the_defaults_are_those_of_the_reference():
    settings = Settings.parse({"store": "django"})
    assert (settings.database, settings.prefix, settings.lease, settings.tasks) == ("default", "idem", 30, {})


@pytest.mark.stores("redis")
def test_projects_with_different_prefixes_share_no_key(local, site):
    echo(1)
    local.configure({"prefix": f"{site.name}-other"})
    local.__exit__()  # The site's own store, and not the one that the fixture opened.
    assert (find_jobs().count(), echo(1), len(ledger.read("echo"))) == (0, 1, 2)


@in_memory
def test_time_limits_in_the_settings_beat_the_decorators(local):
    local.configure({"tasks": {limits_of.name: {"time_limit": timedelta(minutes=1), "soft_time_limit": 50}}})
    job = limits_of.delay("a")
    local.drain()
    assert job.get() == [60, 50]


@in_memory
def test_a_job_that_lets_in_progress_escape_waits_and_uses_no_attempt(local):
    end = begin(local, once.delay("a"))
    with pytest.raises(InProgress):
        once("a")
    job = calls_directly.delay("a")
    for _ in range(3):
        assert (local.drain(), job.state) == (1, "RETRY")
        local.advance(2)
    end()
    local.drain()
    assert (job.get(), [entry.attempt for entry in ledger.read("caller")]) == ("elsewhere", [1] * 4)


@in_memory
def test_on_crash_fail_retries_the_errors_that_its_own_policy_names(local):
    job = careful.delay("a")
    assert (local.drain(), job.state, type(job.result)) == (2, "FAILURE", KeyError)


@in_memory
def test_the_companions_of_autoretry_for_set_the_waits(local):
    job = backs_off.delay("a")
    local.drain()
    for wait in (10, 15, 15):
        local.advance(wait - 2)
        assert local.drain() == 0
        local.advance(2)
        assert local.drain() == 1
    assert job.failed()


@in_memory
def test_a_redelivered_message_revives_nothing(local, site):
    def deliver(id):
        adopt_message(local.engine, broken.name, ["a"], {}, {"id": id, "properties": {"delivery_tag": f"tag {id}"}})
        local.drain()
        return len(ledger.read("broken"))

    first, second = str(uuid4()), str(uuid4())
    assert [deliver(id) for id in (first, first, second)] == [1, 1, 2]


@in_memory
def test_get_gives_up_after_its_timeout(local):
    with pytest.raises(StillWaiting, match="PENDING"):
        echo.delay(1).get(timeout=0)


def test_every_public_error_derives_from_idem_error():
    public = [getattr(celery_idem, name) for name in celery_idem.__all__]
    errors = [each for each in public if isinstance(each, type) and issubclass(each, BaseException)]
    assert Snooze in errors
    assert [error for error in errors if not issubclass(error, IdemError)] == []


@in_memory
def test_arguments_are_unpickled_only_if_celery_accepts_pickle(local):
    pickle.loads(pickle.dumps(Witness()))
    assert len(ledger.read("unpickled")) == 1
    job = pickled.apply_async(["a", Witness()], serializer="pickle")
    local.drain()
    assert (job.state, len(ledger.read("unpickled")), ledger.read("pickled")) == ("FAILURE", 1, [])
    assert isinstance(job.result, IdemError) and "pickle" in str(job.result)
    local.configure(accept_content=["json", "pickle"])
    get_job(job.id).retry()
    local.drain()
    assert (get_job(job.id).state, len(ledger.read("unpickled"))) == ("SUCCESS", 2)


@in_memory
def test_results_are_unpickled_only_if_celery_accepts_pickle(local):
    local.configure(result_serializer="pickle")
    job = returns_witness.delay("a")
    flows = [chain(returns_witness.si("a"), echo.s()).delay(), chord([returns_witness.si("a")], echo.s()).delay()]
    for _ in range(12):  # A flow that cannot go on tries again for some minutes.
        local.drain()
        local.advance(600)
    assert [each.state for each in (job, *flows)] == ["SUCCESS", "FAILURE", "FAILURE"]
    for each in (job, *flows):
        with pytest.raises(IdemError, match="pickle"):
            each.get()
    assert (ledger.read("unpickled"), len(ledger.read("returned"))) == ([], 1)


@in_memory
@pytest.mark.parametrize("setting", ["accept_content", "result_accept_content"])
def test_either_of_celerys_settings_accepts_a_pickled_result(local, setting):
    local.configure(result_serializer="pickle", **{setting: ["json", "pickle"]})
    jobs = [echo.delay(1), chord([add.si(1, 2), add.si(3, 4)], echo.s()).delay()]
    local.drain()
    assert [job.get() for job in jobs] == [1, [3, 7]]


@pytest.mark.stores("redis", "postgres", "mariadb")
def test_two_relayers_at_the_same_moment_deliver_each_entry_once(local, site):
    with transaction.atomic(site.alias):
        for number in range(20):
            each_call.delay(number)
        with Batch(on_success=callback.s(), on_failure=callback.s("failed")) as batch:
            for number in range(20, 30):
                batch.add(each_call.si(number))
        chain(each_call.si(30), each_call.si(31)).delay()
        entries = outbox()
        transaction.set_rollback(True, site.alias)
    for entry in entries:  # As a sender leaves them that dies at its commit.
        sql("INSERT INTO celery_idem_outbox_entries (name,entry) VALUES ('x',%s)", entry)
    together = Barrier(2)

    def relay(_):
        relayer = DjangoTransactions(local.engine)
        deliver = relayer._deliver

        def once_both_have_read(*page, **options):
            relayer._deliver = deliver
            together.wait(60)
            deliver(*page, **options)

        relayer._deliver = once_both_have_read
        while relayer.deliver_outbox():
            pass
        relayer.close()

    in_threads(2, relay)
    local.drain()
    assert sorted(ledger.values("each call")) == list(range(32))
    assert (outbox(), batch.job.status["succeeded"], find_jobs(state="FAILURE").count()) == ([], 10, 0)
    assert (len(ledger.read("callback")), ledger.read("failed")) == (1, [])


def test_an_app_that_ignores_the_setting_and_a_router_that_forbids_the_tables_are_reported(tmp_path):
    store = 'CELERY_IDEM = {"store": "django"}\n'
    unread = "from celery import Celery\napp = Celery('project')"
    code, output = run(tmp_path, "django", "check", settings=store, project=unread)
    assert code and "celery_idem.E003" in output, output
    router = "class Router:\n    def allow_migrate(self, db, label, **hints):\n        return label != 'celery_idem'"
    code, output = run(tmp_path, "django", "check", settings=store + 'DATABASE_ROUTERS = ["no.Router"]', no=router)
    assert code and "celery_idem.E005" in output, output


WITHOUT_PYTEST = """
from django.contrib.auth.models import Group
from django.db import transaction
from django.test import TestCase, TransactionTestCase
from celery_idem import idempotent_task
from celery_idem.harness import Harness
from project import charge, runs

@idempotent_task(atomic=True)
def create(name):
    Group.objects.create(name=name)

class Story:
    def test_story(self):
        runs.clear()
        with Harness(commits=not isinstance(self, TestCase)) as idem:
            assert charge(1) == 1  # The test's own transaction does not count as open.
            for number in (2, 3):
                with transaction.atomic():
                    charge.delay(number)
                    transaction.set_rollback(number == 2)
            idem.crash(create)
            create.delay("once")
            idem.drain()
        assert (runs, Group.objects.get().name) == ([1, 3], "once")

    test_again = test_story

class InATransaction(Story, TestCase): pass
class WithCommits(Story, TransactionTestCase): pass
"""


@pytest.mark.stores("sqlite", "postgres")
def test_the_harness_works_under_djangos_own_runner(site, tmp_path):
    settings = with_auth(site) + '\nCELERY_IDEM = {"store": "django"}'
    code, output = run(tmp_path, "django", "test", "--noinput", settings=settings, test_it=WITHOUT_PYTEST)
    assert code == 0 and "Ran 4 tests" in output, output


@pytest.mark.stores("redis")
def test_the_dashboard_finds_a_celery_message_by_its_id_and_resumes_its_canvas(local, site, browser):  # noqa: F811
    message = celery.chain(broken.si("first"), echo.s()).delay().parent
    local.drain()
    page = Admin(site, browser).log_in("operator")
    page.goto("list/?task=celery_idem.relay")
    expect(page.locator(".idem tbody tr", has_text="ValueError: first")).to_have_count(1)
    page.get_by_label("Search").fill(message.id)
    press(page, "Filter")
    expect(page.locator(".graph .node.FAILURE:not(.flow)")).to_contain_text("broken")
    ledger.set_flag("mended")
    press(page, "Retry")
    expect(page.locator(".messagelist")).to_contain_text("Retried 1 job.")
    local.drain()
    assert ledger.values("echo") == ["first"]
