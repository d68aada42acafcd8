"""One tenant's call is never another's, with a project's own `scope` function."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import celery
import pytest
from django.db import transaction

from celery_idem import (
    PER_CALL,
    BadArguments,
    Batch,
    ConfigError,
    Event,
    JobNotFound,
    KeyConflict,
    Limit,
    RetryPolicy,
    chain,
    current_job,
    find_jobs,
    get_job,
    group,
    idempotent_task,
    step,
    workflow,
)

from ..support import ledger

in_memory = pytest.mark.stores("memory")
_tenant = ContextVar("tenant", default=None)
billed = Event("tests.scopes.billed")


def current_tenant():
    return _tenant.get()


@contextmanager
def tenant(name):
    reset = _tenant.set(name)
    try:
        yield
    finally:
        _tenant.reset(reset)


@pytest.fixture
def scoped(local):
    local.configure({"scope": f"{__name__}.current_tenant"})
    return local


@billed.subscribe
@idempotent_task
def invoice(number):
    ledger.write("invoice", [current_job().scope, number])
    return number


@idempotent_task(retry=RetryPolicy(attempts=1))
def broken(number):
    raise ValueError(number)


@idempotent_task(key=PER_CALL)
def mail(text):
    ledger.write("mail", current_job().scope)


@idempotent_task(retry=RetryPolicy(wait=0))
def mail_all(names):
    for name in names if current_job().attempt == 1 else reversed(names):
        with tenant(name):
            mail.delay("hello")
        if current_job().attempt == 1:
            raise ConnectionError


@idempotent_task
def fan_out(number):
    invoice.delay(number)
    with tenant("east"):
        invoice.delay(number)
    invoice(number + 1)


@idempotent_task(limit=Limit(rate="1/h", per="account"))
def sync(account, page):
    pass


@idempotent_task(retry=RetryPolicy(attempts=1))
def threaded(number):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(invoice.delay, number).result().scope


@workflow
def collect(number):
    invoice(number)


@celery.shared_task
def plain(number):
    return number + 1


def batch(number):
    with Batch(f"upload-{number}") as filling:
        filling.add(invoice.s(number))


WAYS = {
    "delay": lambda n: invoice.delay(n),
    "direct": invoice,
    "many": lambda n: invoice.delay_many([(n,)]),
    "request key": lambda n: invoice.apply_async([n], idempotency_key="request"),
    "chain": lambda n: chain(invoice.si(n)).delay(),
    "flow key": lambda n: group(invoice.si(n)).apply_async(idempotency_key="request"),
    "batch": batch,
    "workflow": lambda n: collect.delay(n),
    "event": billed.publish,
    "task id": lambda n: invoice.apply_async([n], task_id="sync"),
    "by name": lambda n: celery.current_app.send_task(invoice.name, [n]),
    "canvas": lambda n: celery.chain(plain.s(n - 2), plain.s(), invoice.s()).delay(),
}


@in_memory
@pytest.mark.parametrize("way", WAYS)
def test_each_tenant_gets_one_job_however_it_is_sent(scoped, way):
    for name in (None, "north", "south", "north"):
        with tenant(name):
            WAYS[way](1)
        scoped.drain()
    assert ledger.values("invoice") == [[None, 1], ["north", 1], ["south", 1]]


@pytest.mark.stores("redis", "postgres")
def test_a_send_in_a_transaction_keeps_the_scope_of_its_call(scoped, site):
    with transaction.atomic(site.alias):
        for name in ("north", "south"):
            with tenant(name):
                assert invoice.delay(1).scope == name
    scoped.drain()
    assert sorted(ledger.values("invoice")) == [["north", 1], ["south", 1]]


@in_memory
def test_later_steps_undos_and_callbacks_have_the_scope_that_the_flow_names(scoped):
    flow = chain(step(invoice.si(1), undo=invoice.si(-1)), group(broken.s()), on_failure=invoice.si(0))
    jobs = [flow.apply_async(scope=name) for name in ("north", "south")]
    with tenant("east"):
        scoped.drain()
    assert sorted(ledger.values("invoice")) == [[name, n] for name in ("north", "south") for n in (-1, 0, 1)]
    assert [job.scope for job in jobs] == sorted(job.scope for job in find_jobs(broken)) == ["north", "south"]


@in_memory
@pytest.mark.parametrize("left_behind", [None, "south"])
def test_what_a_job_sends_inherits_its_scope_unless_it_switches(scoped, left_behind):
    fan_out.apply_async([1], scope="north")
    with tenant(left_behind):
        scoped.drain()
    assert sorted(ledger.values("invoice")) == [["east", 1], ["north", 1], ["north", 2]]


@pytest.mark.stores("redis")
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_thread_of_a_body_sends_for_the_jobs_tenant_or_raises(site, pool):
    site.configure({"scope": f"{__name__}.current_tenant", "lease": 20}, imports=[__name__])
    site.worker(pool=pool, wait=False)
    found = [threaded.apply_async([1], scope=name).get(60, propagate=False) for name in ("north", "south")]
    assert found == ["north", "south"] if pool == "prefork" else all("copy_context" in str(error) for error in found)


@in_memory
def test_a_function_that_only_works_in_a_request_does_not_stop_a_job(local):
    request = ContextVar("request")
    local.configure({"scope": lambda: request.get()})
    fan_out.apply_async([1], scope="north")
    local.drain()
    assert sorted(ledger.values("invoice")) == [["north", 1], ["north", 2]]


@in_memory
def test_a_retried_sender_may_meet_its_tenants_in_another_order(scoped):
    mail_all.delay(["north", "south"])
    scoped.drain()
    assert sorted(ledger.values("mail")) == ["north", "south"]


@in_memory
def test_a_scope_can_be_named(scoped):
    with tenant("north"):
        [job] = billed.scoped("south").publish(1)
        assert invoice.apply_async([1], scope="south") == job != invoice.delay(1)
        assert invoice.apply_async([1], scope=None).scope is None
    assert get_job(job.id, scope="south") == get_job(job.id) == job
    for other in ("north", None):
        with pytest.raises(JobNotFound, match="scope"):
            get_job(job.id, scope=other)
    with tenant("north"):
        assert get_job(invoice.si(1), scope="south") == job != get_job(invoice.si(1))


@in_memory
def test_a_limit_with_per_holds_for_each_tenant_apart(scoped):
    jobs = [sync.apply_async([1, page], scope=name) for name in ("north", "south") for page in (1, 2)]
    scoped.drain()
    assert [job.state for job in jobs] == ["SUCCESS", "PENDING"] * 2


@in_memory
def test_a_call_without_a_tenant_keeps_its_key(local):
    def keys():
        return [job.snapshot.key for job in (invoice.delay(1), chain(invoice.si(2), broken.s()).delay())]

    before = keys()
    local.configure({"scope": current_tenant})
    assert keys() == before


@pytest.mark.stores("redis", "postgres")
@pytest.mark.parametrize("way", ["delay", "direct", "request key", "chain", "flow key", "batch"])
def test_turning_scopes_on_repeats_nothing(local, way):
    WAYS[way](1)
    local.drain()
    local.configure({"scope": current_tenant})
    with tenant("north"), pytest.raises(KeyConflict, match=r"before scopes were in use.*scope=None.*forget"):
        WAYS[way](1)
    WAYS[way](1)
    local.drain()
    assert ledger.values("invoice") == [[None, 1]]

    find_jobs().forget()
    with tenant("north"):
        WAYS[way](1)
    local.drain()
    assert ledger.values("invoice") == [[None, 1], ["north", 1]]


@pytest.mark.stores("redis")
def test_a_job_from_before_scopes_stands_in_the_way_only_while_it_is_remembered(local):
    invoice(1)
    local.configure({"scope": current_tenant})
    local.advance(8 * 86400)
    assert not invoice.apply_async([1], scope="north").duplicate


@in_memory
@pytest.mark.parametrize("name", ["", 7, "a\0b", "x" * 256], ids=["empty", "number", "NUL", "long"])
def test_a_scope_that_is_no_name_is_refused(scoped, name):
    with pytest.raises(BadArguments, match="scope"):
        invoice.apply_async([1], scope=name)
    with tenant(name), pytest.raises(ConfigError, match="must return None"):
        invoice.delay(1)
    assert find_jobs().count() == 0


@in_memory
def test_a_path_that_leads_to_no_function_is_named(local):
    local.configure({"scope": f"{__name__}.missing"})
    with pytest.raises(ConfigError, match=r"scope.*missing"):
        invoice.delay(1)
