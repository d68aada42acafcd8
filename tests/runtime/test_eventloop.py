"""Which loop an `async def` body runs on, and what it sees there."""

import asyncio
import os
import signal
import sys
import threading

import anyio.to_thread
import pytest
import redis.asyncio
from asgiref.sync import sync_to_async
from celery import current_task
from celery.exceptions import SoftTimeLimitExceeded, TimeoutError
from fastapi import FastAPI
from fastapi.testclient import TestClient

from celery_idem import PER_CALL, RetryPolicy, chain, get_job, idempotent_task
from celery_idem.runtime import eventloop

from ..support import ledger, servers
from ..support.faults import intercepted
from ..support.tasks import add, broken, echo

pytestmark = pytest.mark.stores("memory")
ONCE = RetryPolicy(attempts=1)


@idempotent_task(key=PER_CALL, retry=ONCE)
async def loop_id():
    return id(asyncio.get_running_loop())


@idempotent_task(bind=True, retry=ONCE)
async def meet(self, name, party):
    """Waits until the whole party is running."""

    async def seen():
        while len(ledger.values("met")) < party:
            await asyncio.sleep(0.005)
        return [*self.request.args, current_task.request.id]

    ledger.note("met", name)
    return await asyncio.wait_for(asyncio.create_task(seen()), 60)


@idempotent_task(retry=ONCE)
async def waits(how):
    if how == "get":
        return echo.apply_async([1], countdown=60).get(disable_sync_subtasks=False)
    return await (await loop_id.adelay()).aget(disable_sync_subtasks=False)


@idempotent_task
def is_in_loop():
    return bool(asyncio._get_running_loop())


def test_six_jobs_on_one_client_make_six_increments(local, site):
    servers.need("redis")
    client = redis.asyncio.Redis.from_url(servers.URLS["redis"])

    @idempotent_task(shared=False, name=f"bump-{site.name}", retry=ONCE)
    async def bump(number):
        return await client.incr(f"{site.name}:count") if number else await client.aclose()

    first, second = bump.delay(1), bump.delay(2)
    local.drain()
    assert [first.get(), second.get(), bump(3), bump(4), bump.apply([5]).get(), bump.apply([6]).get()] == [*range(1, 7)]
    bump(0)


def test_an_awaited_call_runs_on_the_callers_loop_however_many_wait(local):
    async def view():
        assert await loop_id() == id(asyncio.get_running_loop())
        return await asyncio.gather(*(meet(name, 50) for name in range(50)))

    seen = asyncio.run(view())
    assert sorted(seen) == sorted([entry.value, 50, entry.id] for entry in ledger.read("met"))


def test_a_forked_child_has_a_loop_of_its_own(local):
    parents = loop_id()
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            os._exit(int(loop_id() == parents))
        finally:
            os._exit(2)
    assert (os.waitpid(child, 0)[1], loop_id()) == (0, parents)


def test_a_job_outlasts_the_calls_that_it_has_gathered(local, site):
    @idempotent_task(shared=False, name=f"slow-{site.name}")
    async def slow():
        while not ledger.flag("raised"):
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.1)
        ledger.note("slow")

    async def fail():
        ledger.set_flag("raised")
        raise ValueError

    @idempotent_task(shared=False, name=f"outer-{site.name}", retry=ONCE)
    async def outer():
        await asyncio.gather(slow(), fail())

    job = outer.delay()
    local.drain()
    assert (job.state, len(ledger.read("slow"))) == ("FAILURE", 1)


def test_a_call_runs_to_its_end_when_its_caller_gives_up(local):
    async def view():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(meet("impatient", 2), 0.05)
        await meet("late", 2)
        job = await meet.adelay("impatient", 2)
        while not job.ready():
            await asyncio.sleep(0.005)
        return job.state

    assert (asyncio.run(view()), sorted(ledger.values("met"))) == ("SUCCESS", ["impatient", "late"])


def test_a_soft_time_limit_cancels_the_body_and_lets_it_make_queries(local, site):
    def expire(*_):
        raise SoftTimeLimitExceeded

    @idempotent_task(shared=False, name=f"slow-{site.name}", retry=ONCE)
    async def slow():
        try:
            await asyncio.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            await asyncio.sleep(60)
        finally:
            ledger.note("cleaned up", await sync_to_async(threading.get_ident)())

    job, before = slow.delay(), signal.signal(signal.SIGUSR1, expire)
    try:
        local.drain()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (type(job.result), ledger.values("cleaned up")) == (SoftTimeLimitExceeded, [threading.get_ident()])


def test_an_interruption_just_as_the_body_begins_does_not_leave_it_running(local, site):
    @idempotent_task(shared=False, name=f"slow-{site.name}", retry=ONCE)
    async def slow():
        try:
            ledger.note("began")
            await asyncio.sleep(60)
        finally:
            ledger.note("ended")

    def interrupt_once(real, *args):
        real(*args)
        if not ledger.flag("interrupted"):
            ledger.set_flag("interrupted")
            ledger.until(lambda: ledger.read("began"))
            raise SoftTimeLimitExceeded

    with intercepted(eventloop._shared_loop(()), "call_soon_threadsafe", interrupt_once):
        job = slow.delay()
        local.drain()
    assert (type(job.result), len(ledger.read("ended"))) == (SoftTimeLimitExceeded, 1)


@pytest.mark.stores("redis")
def test_a_script_ends_although_it_has_left_a_call_on_a_loop_that_it_runs_no_more(site):
    script = site.python(f"""
import asyncio
from {__name__} import ledger, meet

async def main():
    main.call = asyncio.ensure_future(meet("alone", 2))
    while not ledger.read("met"):
        await asyncio.sleep(0.01)

asyncio.new_event_loop().run_until_complete(main())
""")
    assert script.wait(20) == 0, script.output()
    assert get_job(meet.si("alone", 2)).state == "FAILURE"


def test_the_loop_outlives_a_body_that_exits_or_stops_it(local, site):
    @idempotent_task(shared=False, name=f"quit-{site.name}")
    async def quit():
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0.01)
        sys.exit(3)

    before = loop_id()
    with pytest.raises(SystemExit):
        quit()
    assert loop_id() == before


def test_in_eager_mode_a_body_sends_async_jobs_with_or_without_await(local, site):
    local.configure(task_always_eager=True)

    @idempotent_task(shared=False, name=f"outer-{site.name}", retry=ONCE)
    async def outer():
        own = id(asyncio.get_running_loop())
        return [await (await loop_id.adelay()).aget() == own, loop_id.delay().state]

    assert outer.delay().get() == [True, "SUCCESS"]


@pytest.mark.stores("memory", "redis", "postgres")
def test_adelay_and_aget_leave_the_store_to_another_thread(local):
    def off_loop(real, *args):
        assert not asyncio._get_running_loop()
        return real(*args)

    async def view():
        jobs = [await echo.adelay(1), await chain(add.s(1), add.s(3)).adelay(2), await broken.adelay("x")]
        later = await echo.aapply_async([2], countdown=60)
        with pytest.raises(TimeoutError, match="still PENDING after 0 s"):
            await later.aget(0)
        with pytest.raises(RuntimeError, match="drain"):
            await later.aget()
        await asyncio.to_thread(local.drain)
        with pytest.raises(ValueError, match="x"):
            await jobs[2].aget()
        return await jobs[0].aget(), await jobs[1].aget()

    with intercepted(local.engine.store, "commit", off_loop), intercepted(local.engine.store, "read", off_loop):
        assert asyncio.run(view()) == (1, 6)


@pytest.mark.stores("redis")
@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_bodies_run_side_by_side_in_a_pool_and_may_not_block_it(site, pool):
    site.configure({"lease": 30}, imports=[__name__])
    site.worker(pool=pool, concurrency=4)
    jobs = [meet.delay(name, 3) for name in range(3)]
    assert [job.get(60) for job in jobs] == [[name, 3, job.id] for name, job in enumerate(jobs)]
    assert (waits.delay("aget").get(60), is_in_loop.delay().get(60)) == (loop_id.delay().get(60), False)
    with pytest.raises(RuntimeError, match="aget"):
        waits.delay("get").get(60)


def test_a_test_can_run_jobs_on_the_loop_of_fastapis_client(local):
    job = loop_id.delay()
    with TestClient(FastAPI()) as client:
        client.portal.call(anyio.to_thread.run_sync, local.drain)
        assert job.result == id(client.portal.call(asyncio.get_running_loop))
