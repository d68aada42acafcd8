"""Jobs run through a list of brokers, whichever of them is up."""

import pytest

from ..support import ledger
from ..support.ledger import until
from ..support.tasks import echo
from .services import Redis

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
