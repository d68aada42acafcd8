"""What becomes of a flow when the library's own attempt to advance it raises."""

import pytest

from celery_idem import chain, step
from celery_idem.machine import upkeep
from celery_idem.stores import Change, Part

from ..support import ledger
from ..support.faults import assert_consistent, assert_empties, intercepted
from ..support.ledger import set_flag
from ..support.shop import charge, effects, refund
from ..support.tasks import callback, echo

pytestmark = pytest.mark.stores("memory", "redis", "postgres")


def out_of_memory(real, owner, names):
    """For `parts`: the fourth step of a long chain cannot be read while the flag is set."""
    if "steps3" in names and ledger.flag("no memory"):
        raise MemoryError
    return real(owner, names)


def long_order():
    steps = echo.si(0), echo.si(1), step(charge.si(1), undo=refund.si(1)), *map(echo.si, range(3, 60))
    return chain(*steps, on_failure=callback.s("alert"))


def wait_out(local, tries):
    for _ in range(tries):
        local.drain()
        local.advance(600)


def test_an_error_that_passes_only_delays_a_flow(site, local):
    set_flag("no memory")
    with intercepted(local.engine.store, "parts", out_of_memory):
        flow = long_order().delay()
        wait_out(local, 3)
        assert flow.state == "STARTED"
        set_flag("no memory", False)
        local.drain()
    assert (flow.result, effects(1), ledger.values("alert")) == (59, ["charge"], [])
    assert ledger.values("echo") == [0, 1, *range(3, 60)]
    assert_empties(site, local)


def test_an_error_that_lasts_fails_a_flow_with_its_undo_and_callback_and_it_can_be_retried(local):
    set_flag("no memory")
    with intercepted(local.engine.store, "parts", out_of_memory):
        flow = long_order().delay()
        wait_out(local, upkeep.TRIES)
    assert (flow.state, type(flow.result)) == ("FAILURE", MemoryError)
    assert (effects(1), len(ledger.values("alert"))) == (["charge", "refund"], 1)
    assert_consistent(local.engine.store)
    flow.retry()
    local.drain()
    assert (flow.result, effects(1)) == (59, ["charge", "refund", "charge"])


@pytest.mark.parametrize("data", ["", "{broken"])
def test_a_flow_with_a_damaged_step_is_undone_and_calls_on_failure(local, data):
    flow = long_order().delay()
    local.engine.store.commit(Change("v", parts=[Part(flow.id, "steps3", "", 0, data)]))
    local.drain()
    assert (flow.state, effects(1), len(ledger.values("alert"))) == ("FAILURE", ["charge", "refund"], 1)


def test_a_flow_whose_undo_is_damaged_too_fails_and_calls_on_failure(local):
    flow = long_order().delay()

    def damage_after_charge(real, owner, names):
        return {} if effects(1) and names[0].startswith("steps") else real(owner, names)

    with intercepted(local.engine.store, "parts", damage_after_charge):
        local.drain()
    assert (flow.state, effects(1), len(ledger.values("alert"))) == ("FAILURE", ["charge"], 1)
