"""Bad input gets a clear error or a visible failed job, and never stops a worker, a lane or the sweeper."""

import sys
from functools import reduce

import pytest
import redis

from celery_idem import (
    BadArguments,
    DamagedRecord,
    IdemError,
    Limit,
    OutcomeUnknown,
    ResultUnavailable,
    RetryPolicy,
    chain,
    find_jobs,
    get_job,
    group,
    idempotent_task,
)
from celery_idem.compat.publishing import HEADER
from celery_idem.model.codec import LARGEST
from celery_idem.stores import Change, Part, Write

from ..support import ledger, servers
from ..support.faults import assert_consistent
from ..support.tasks import echo

ODD = "nul \0 surrogate \udc80 newline \n quote '\" percent %s 🐍"


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), [])


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError(ODD)

    __repr__ = __str__


class Secretive(Exception):
    @property
    def args(self):
        raise RuntimeError


class Picky(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}", sys.stdout)


class Unstorable:
    def __json__(self):
        raise ValueError(ODD * 200)


ERRORS = {
    "odd": lambda: ValueError(ODD),
    "long": lambda: ValueError("x" * 2 * LARGEST),
    "unprintable": Unprintable,
    "secretive": Secretive,
    "picky": lambda: Picky(code=7),
    "homeless": type("Homeless|\n🐍" * 50, (Exception,), {"__module__": None}),
}
RESULTS = {
    "huge": lambda: "x" * LARGEST,
    "deep": lambda: nested(100_000),
    "object": object,
    "unstorable": Unstorable,
    "circular": lambda: (loop := []).append(loop) or loop,
}


@idempotent_task(retry=RetryPolicy(attempts=2, wait=0))
def raises(name):
    raise ERRORS[name]()


@idempotent_task
def returns(name):
    ledger.note("returns", name)
    return RESULTS[name]()


@idempotent_task(key="name", retry=RetryPolicy(attempts=1))
def mirror(name, value):
    return value


@idempotent_task
def length(value):
    return len(value)


@idempotent_task
def exits():
    sys.exit(3)


def overwrite(store, job, edit):
    row = store.read([job.id])[job.id]
    store.commit(
        Change("edited", [Write(row.id, row.version, row.index, row.due, row.token, edit(row.data), key=row.key)])
    )
    return edit(row.data)


@pytest.mark.stores("memory")
@pytest.mark.parametrize("name", RESULTS)
def test_arguments_that_cannot_be_stored_are_refused_by_name(local, name):
    for call in (echo.delay, echo, lambda value: mirror.delay("key", value), lambda v: chain(echo.si(v)).delay()):
        with pytest.raises(BadArguments, match=r"echo|mirror"):
            call(RESULTS[name]())
    assert find_jobs().count() == 0


@pytest.mark.stores("memory")
def test_arguments_of_any_depth_are_refused_or_end_visibly(local):
    jobs = []
    for depth in (50, 150, 300, 450, 900, 990, 1400, 5000, 9990):
        try:
            jobs += [mirror.delay(depth, nested(depth)), length.delay(nested(depth))]
        except BadArguments:
            assert depth > 50
    local.drain()
    assert all(job.ready() for job in jobs)


def test_a_result_that_cannot_be_stored_is_still_a_success(local):
    jobs = [returns.delay(name) for name in RESULTS]
    flow = chain(returns.si("unstorable"), echo.s()).delay()
    local.drain()
    for job in jobs:
        assert job.successful()
        with pytest.raises(ResultUnavailable, match="returns"):
            job.get()
    assert isinstance(flow.result, ResultUnavailable)
    assert ledger.values("returns") == list(RESULTS)


@pytest.mark.stores("redis", "postgres", "mariadb")
@pytest.mark.timeout(90)
def test_the_largest_value_passes_through_a_flow_however_it_is_escaped(local):
    value = "\\" * (LARGEST // 2 - 1000)  # Every layer doubles these.
    flow = chain(mirror.si("large", value), length.s()).delay()
    local.drain()
    assert flow.result == len(value)


def test_exceptions_that_cannot_be_stored_or_printed_become_readable_failures(local):
    jobs = {name: raises.delay(name) for name in ERRORS}
    flow = group(raises.si(name) for name in ERRORS).delay()
    local.drain()
    assert flow.status["failed"] == find_jobs(raises, "FAILURE").count() == len(ERRORS)
    texts = {name: str(job.result) for name, job in jobs.items()}
    assert not any(isinstance(job.result, DamagedRecord) for job in jobs.values())
    assert "surrogate" in texts["odd"] and "Unprintable" in texts["unprintable"] and "code 7" in texts["picky"]
    assert len(texts["long"]) < 3000
    assert all("in raises" in job.traceback for job in jobs.values())


def test_nul_and_lone_surrogates_are_kept_wherever_text_goes(local):
    long = ODD * 200
    jobs = [
        mirror.delay(ODD, ODD),
        mirror.delay(ODD.replace("\udc80", "\udc81"), {ODD: long}),
        echo.apply_async([1], idempotency_key=ODD, headers={ODD: ODD}, shadow=ODD),
        chain(mirror.si("long", long), echo.s()).delay(),
    ]
    local.drain()
    assert [job.result for job in jobs] == [ODD, {ODD: long}, 1, long]
    with pytest.raises(IdemError):
        get_job(ODD)


@pytest.mark.parametrize("option", ["queue", "routing_key"])
@pytest.mark.parametrize("name", ["\udc80", "a\0b", "q" * 300])
@pytest.mark.stores("memory")
def test_routing_that_no_broker_takes_is_refused(local, option, name):
    with pytest.raises(BadArguments, match=option):
        echo.apply_async([1], **{option: name})


@pytest.mark.parametrize("countdown", [0, 5])
@pytest.mark.parametrize("edit", [lambda data: data[:-9], lambda data: "3" + data[1:]], ids=["damaged", "newer"])
def test_an_unreadable_record_fails_visibly_and_is_never_overwritten_or_pruned(local, edit, countdown):
    store = local.engine.store
    job, behind = (echo.apply_async([number], countdown=countdown) for number in (1, 2))
    data = overwrite(store, job, edit)
    for _ in range(2):
        for call in (echo, echo.delay):
            with pytest.raises(DamagedRecord, match=job.id):
                call(1)
        local.advance(5)
        local.drain()
        assert behind.result == 2
        assert job.failed() and isinstance(job.result, DamagedRecord)
        job.retry()
    local.drain()
    local.advance(10 * 365 * 86400)
    local.drain()
    assert store.read([job.id])[job.id].data == data
    assert ledger.values("echo") == [2]

    overwrite(store, job, lambda _: "2" + data[1:])  # As the newer release sees it.
    if data[0] == "3":
        job.retry()
        local.drain()
        assert job.result == 1


@pytest.mark.parametrize("act", ["ready", "resolve", "forget", "revoke"])
def test_a_damaged_job_gives_up_its_place_in_a_limit(local, act):
    local.configure({"tasks": {echo.name: {"limit": Limit(concurrency=1)}}})
    job, behind = echo.delay(1), echo.delay(2)
    overwrite(local.engine.store, job, lambda data: data[:-9])
    getattr(job, act)()
    local.drain()
    assert (behind.result, ledger.values("echo")) == (2, [2])


@pytest.mark.parametrize("all_held", [False, True])
def test_a_damaged_limiter_is_made_anew_and_keeps_its_queue(local, all_held):
    local.configure({"tasks": {echo.name: {"limit": Limit(rate="1/m")}}})
    echo.delay_many((number,) for number in range(3))
    if all_held:
        local.drain()
    overwrite(local.engine.store, local.engine.configs[echo.name].limits_for((), {}, None)[0], lambda data: data[:-9])
    for minutes in range(3):
        local.drain()
        assert ledger.values("echo") == list(range(minutes + 1))
        local.advance(61)


@pytest.mark.parametrize("make", [chain, group])
@pytest.mark.parametrize("act", ["resolve", "forget"])
def test_a_flow_whose_member_was_damaged_can_be_revoked_and_run_again(local, make, act):
    flow = make(echo.si(1), echo.si(2)).delay()
    member = next(flow.members())
    overwrite(local.engine.store, member, lambda data: data[:-9])
    local.drain()
    flow.revoke()
    assert flow.state == "STARTED"  # A newer release may yet read the member, and end it.
    getattr(member, act)()
    flow.revoke()
    assert flow.state == "REVOKED"
    flow.retry()
    local.drain()
    assert flow.successful()
    assert sorted(ledger.values("echo")) == ([1, 2] if act == "forget" else [2])
    assert_consistent(local.engine.store)


@pytest.mark.stores("redis")
@pytest.mark.timeout(30)
@pytest.mark.parametrize("countdown", [0, 5])
def test_a_foreign_value_under_a_redis_key_fails_visibly(local, site, countdown):
    job, behind = (echo.apply_async([number], countdown=countdown) for number in (1, 2))
    with redis.Redis.from_url(servers.URLS["redis"]) as client:
        client.set(f"{{{site.name}}}/{job.id}", b"\xff not a record")
    local.advance(5)
    local.drain()
    assert behind.result == 2
    with pytest.raises(DamagedRecord):
        echo.delay(1)


@pytest.mark.parametrize("data", ["", "{broken", "!x", '{"__type__":"decimal","__value__":"x"}'])
def test_damaged_or_missing_arguments_fail_the_job_by_name(local, data):
    job, behind = echo.delay("x" * 5000), echo.delay(2)
    local.engine.store.commit(Change("v", parts=[Part(job.id, "args", "", 0, data)]))
    local.drain()
    assert job.failed() and isinstance(job.result, DamagedRecord)
    assert ledger.values("echo") == [behind.result]


@pytest.mark.parametrize("data", ["", "{broken"])
def test_a_flow_with_a_damaged_step_fails_visibly(local, data):
    flow = chain(echo.si(number) for number in range(60)).delay()
    local.engine.store.commit(Change("v", parts=[Part(flow.id, "steps3", "", 0, data)]))
    local.drain()
    assert flow.failed()
    assert ledger.values("echo") == [0, 1, 2]


@pytest.mark.stores("redis")
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_outlives_malformed_messages_and_unruly_bodies(site, pool):
    site.configure({"lease": 30}, imports=[__name__])
    worker = site.worker(pool=pool, concurrency=1)
    lane = f'["{echo.name}","celery"]'
    wakes = [1, "x", [], {}, {"lane": "["}, {"lane": lane}, {"lane": f'["{echo.name}","celery",5]', "number": 1}]
    wakes += [{"lane": lane, "number": number, "pace": number} for number in ("x", -1, 10**30, float("inf"), 2**62)]
    wakes += [{"lane": f'["{echo.name}",{{}}]', "number": 1, "pace": 1}]
    bodies = [None, "text", [1], [5, 5, 5], [[1, 2, 3], {}, {}], [[], {"unknown": 1}, {}], [[1], {}, {"chain": 5}]]
    messages = [(([], None, {}), {HEADER: wake}) for wake in wakes] + [(body, {}) for body in bodies]
    with site.app.producer_or_acquire() as producer:
        for number, (body, headers) in enumerate(messages):
            headers = {"task": echo.name, "id": f"bad-{number}", **headers}
            producer.publish(body, routing_key="celery", headers=headers, serializer="json")
    failing = [raises.delay(name) for name in ERRORS]
    odd = echo.apply_async([ODD], headers={ODD: ODD}, shadow=ODD)
    exited, unstorable = exits.delay(), [returns.delay(name) for name in RESULTS]

    ledger.until(lambda: all(job.failed() for job in failing) and all(job.successful() for job in unstorable), 60)
    assert not any(isinstance(job.result, OutcomeUnknown) for job in failing)
    assert odd.get(30) == ODD
    assert isinstance(exited.get(60, propagate=False), OutcomeUnknown)
    assert echo.delay("still working").get(30) == "still working"
    assert worker.poll() is None
    assert "Waker failed" not in worker.output()
