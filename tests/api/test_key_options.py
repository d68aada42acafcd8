"""The rarer ways to state a key, and what they merge."""

import pytest

from celery_idem import BadArguments, idempotent_task
from celery_idem.runtime.calls import BEAT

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
