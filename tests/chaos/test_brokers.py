"""Brokers as they are deployed: in a list of which some are down, and with a limit on deliveries."""

import pytest
from kombu import Queue

from ..support import ledger, servers
from ..support.ledger import until
from ..support.tasks import echo
from .services import HOST, Proxy, Redis

pytestmark = pytest.mark.stores("redis")


@pytest.fixture
def brokers(site, own):
    both = own(Redis()), own(Redis())
    site.configure(broker_url=";".join(broker.url for broker in both), broker_transport_options={})
    return both


def test_a_sender_wakes_through_the_next_broker_whenever_one_is_down(site, brokers):
    first, second = brokers
    first.kill()
    echo.delay(1)
    until(lambda: second.client.llen("celery"))
    first.start()
    second.kill()
    echo.apply_async([2], queue="low")
    until(lambda: first.client.llen("low"))


def test_jobs_run_on_a_worker_that_has_failed_over_even_when_the_first_broker_is_back(site, brokers):
    first, second = brokers
    first.kill()
    site.worker(concurrency=1)
    first.start()
    echo.delay("on the second")
    until(lambda: ledger.values("echo"))
    second.kill()
    echo.delay("on the first")
    until(lambda: ledger.values("echo") == ["on the second", "on the first"], 60)


def test_a_plain_message_outlasts_the_delivery_limit_while_the_store_is_away(site, own):
    servers.need("rabbitmq")
    store = own(Proxy(own(Redis())))
    queue = Queue(site.name, routing_key=site.name, queue_arguments={"x-queue-type": "quorum", "x-delivery-limit": 1})
    site.configure(
        {"store": f"redis://{HOST}:{store.port}"},
        broker_url=servers.URLS["rabbitmq"],
        broker_transport_options={},
        task_queues=[queue],
        task_default_queue=site.name,
        worker_enable_remote_control=False,
        worker_detect_quorum_queues=False,  # Or Celery would leave 28 queues for countdowns on the server.
        worker_prefetch_multiplier=0,
    )
    try:
        worker = site.worker("--without-heartbeat", concurrency=1, queues=site.name)
        store.cut()
        site.app.send_task(echo.name, ["\N{EURO SIGN}"], compression="zlib")
        until(lambda: worker.output().count("was cut short") >= 4)
        store.mend()
        assert until(lambda: ledger.values("echo")) == ["\N{EURO SIGN}"]
    finally:
        for process in site.processes:
            process.kill()
        with site.app.connection_for_write() as connection:
            connection.default_channel.queue_delete(site.name)
            connection.default_channel.exchange_delete(site.name)
