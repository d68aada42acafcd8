"""What senders and workers do while the store or the broker is away, and when it is back."""

import os
import signal
import time

import pytest

from celery_idem import Batch, StoreUnavailable, chain
from celery_idem.model.rows import Phase
from celery_idem.stores import Change, Claim, Write
from celery_idem.stores.redis import RedisStore

from ..support import ledger
from ..support.tasks import blocked, echo
from .services import HOST, Proxy, Redis

pytestmark = pytest.mark.stores("redis")


def test_without_the_store_every_call_raises_and_nothing_runs(own, site):
    server = own(Redis(*Redis.DURABLE))
    site.configure({"store": server.url, "lease": 30})
    server.kill()
    site.worker()
    for call in (echo, echo.delay, lambda n: chain(echo.si(n)).delay(), lambda n: Batch(n).__enter__()):
        with pytest.raises(StoreUnavailable):
            call(1)
    site.python("app.send_task('tests.support.tasks.echo', [2])\napp.send_task('tests.support.tasks.echo', [2])").wait(
        60
    )
    ledger.until(
        lambda: "store is not available" in site.processes[0].output().partition("tests.support.tasks.echo")[2]
    )
    assert not ledger.read()

    server.start()
    assert ledger.until(lambda: ledger.values("echo")) == [2]
    assert echo.delay(3).get(30) == 3
    assert ledger.values("echo") == [2, 3]


def test_after_an_outage_a_holder_has_a_whole_lease_in_which_to_come_back(own, site):
    server = own(Redis(*Redis.DURABLE))
    proxy = own(Proxy(server))
    site.configure({"store": f"redis://{HOST}:{proxy.port}", "lease": 4})
    site.worker(concurrency=1)
    site.configure({"store": server.url})
    job = blocked.delay("gate")
    ledger.until(lambda: ledger.values("blocked"))
    site.worker(concurrency=1)

    # No worker hears this queue. Waiting for a run could use up the grace: the busy worker may prefetch its wake-ups.
    marker = echo.apply_async(["swept"], countdown=3, queue="unheard")
    server.kill()
    proxy.cut()
    lapsed = time.monotonic() + 4
    ledger.until(lambda: time.monotonic() > lapsed)
    server.start()
    # The sweeper's turn that ends this countdown has first looked at the lapsed lease.
    ledger.until(lambda: site.engine.read(marker.id).phase is Phase.READY)
    proxy.mend()
    ledger.set_flag("gate")
    assert job.get(30) == "gate"
    assert [entry.attempt for entry in ledger.read("blocked")] == [1]


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_sending_does_not_wait_for_the_broker_and_the_job_runs_when_it_is_back(own, site, fault):
    broker = own(Redis())
    proxy = own(Proxy(broker))
    site.configure({"lease": 30}, broker_url=f"redis://{HOST}:{proxy.port}", broker_transport_options={})
    echo.delay(0)
    ledger.until(lambda: broker.client.llen("celery"))
    broker.client.delete("celery")

    getattr(proxy, fault)()
    jobs = [echo.delay(number) for number in range(1, 20)]
    # A short-lived sender does not hang on its way out either.
    assert site.python("from tests.support.tasks import echo\necho.delay(20)").wait(60) == 0
    assert not broker.client.llen("celery")

    proxy.mend(silent_for_ever=True)
    # This process gives its dead connection up, and wakes workers again.
    ledger.until(lambda: echo.apply_async([time.time()], queue="unheard") and broker.client.llen("unheard"))
    site.worker()
    assert [job.get(60) for job in jobs] == list(range(1, 20))
    ledger.until(lambda: sorted(ledger.values("echo")) == list(range(21)))


def test_a_worker_without_its_broker_does_not_renew_the_lease_of_a_dead_child(own, site):
    broker = own(Redis())
    proxy = own(Proxy(broker))
    site.configure(broker_url=f"redis://{HOST}:{proxy.port}/0")
    cut_off = site.worker()
    blocked.delay("gate")
    child = ledger.until(lambda: ledger.read("blocked"))[0].pid
    site.configure(broker_url=broker.url)
    site.worker()
    proxy.cut()
    ledger.until(lambda: "Connection to broker lost" in cut_off.output())
    os.kill(child, signal.SIGKILL)
    ledger.until(lambda: len(ledger.read("blocked")) > 1, 60)


def test_a_claim_that_a_crash_tore_off_redis_log_costs_no_other_job_its_place(own):
    server = own(Redis(*Redis.DURABLE))
    store = RedisStore(server.url, "idem")
    ids = [letter * 32 for letter in "abc"]
    store.commit(Change("sent", [Write(id, "", "ready", due, "", "data") for due, id in enumerate(ids)]))
    claim = Change("claimed", claim=Claim("ready", "running", "token", 9, "pause"))
    store.commit(claim)
    server.kill()
    (log,) = server.folder.rglob("*.incr.aof")
    os.truncate(log, log.stat().st_size - 20)
    server.start()
    assert store.commit(claim).claimed.id == ids[0]
    server.kill()
    server.start()
    assert [row.id for row in store.page("ready", (-1, ""), 9, 9)] == ids[1:]


def test_a_worker_goes_on_consuming_after_its_acknowledgements_have_failed(site):
    worker = site.python("""
from kombu.transport import redis
from redis import BusyLoadingError

def refuse(*args, **kwargs):
    raise BusyLoadingError

redis.QoS._remove_from_indices = refuse
app.worker_main(["worker", "--concurrency=1", "--prefetch-multiplier=1", "--without-mingle", "--without-gossip"])
""")
    site.await_ready(worker)
    for number in range(3):
        assert site.app.send_task(echo.name, [number]) and ledger.until(lambda n=number: n in ledger.values("echo"))
