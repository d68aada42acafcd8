"""Flows are written, joined and given options as Celery's canvases are."""

import pytest

from celery_idem import chain, chord, group

from ..support import ledger
from ..support.tasks import add, callback, echo

in_memory = pytest.mark.stores("memory")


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
