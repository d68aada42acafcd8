"""Workers take turns at sweeping."""

from functools import partial

import pytest

from celery_idem.compat.offline import patched
from celery_idem.model.rows import SECOND
from celery_idem.runtime.sweeper import TICK, Sweeper

pytestmark = pytest.mark.stores("memory", "redis", "postgres")


@pytest.mark.stores("redis")
def test_a_worker_that_missed_a_turn_comes_back_in_time_to_contend_for_the_next(local):
    first, second = Sweeper(local.engine), Sweeper(local.engine)
    first._outbox.stop()
    with patched(local.engine.clock, now=partial(int, local.engine.clock.now())):
        assert 0.9 * TICK <= first.work() <= 1.1 * TICK
        local.engine.clock.now = partial(int, local.engine.clock.now() + 0.5 * TICK * SECOND)
        assert 0.4 * TICK <= second.work() <= 0.6 * TICK
