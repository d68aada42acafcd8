"""Nothing is unpickled unless Celery's settings accept pickle."""

import pickle

import pytest

from celery_idem import IdemError, chain, chord, get_job, idempotent_task

from ..support import ledger
from ..support.tasks import add, echo

in_memory = pytest.mark.stores("memory")


@idempotent_task(key="name")
def pickled(name, value):
    ledger.note("pickled")
    return value


class Witness:
    """Unpickling it leaves an entry in the ledger."""

    def __reduce__(self):
        return ledger.write, ("unpickled",)


@idempotent_task
def returns_witness(name):
    ledger.note("returned")
    return Witness()


@in_memory
def test_arguments_are_unpickled_only_if_celery_accepts_pickle(local):
    pickle.loads(pickle.dumps(Witness()))
    assert len(ledger.read("unpickled")) == 1
    job = pickled.apply_async(["a", Witness()], serializer="pickle")
    local.drain()
    assert (job.state, len(ledger.read("unpickled")), ledger.read("pickled")) == ("FAILURE", 1, [])
    assert isinstance(job.result, IdemError) and "pickle" in str(job.result)
    local.configure(accept_content=["json", "pickle"])
    get_job(job.id).retry()
    local.drain()
    assert (get_job(job.id).state, len(ledger.read("unpickled"))) == ("SUCCESS", 2)


@in_memory
def test_results_are_unpickled_only_if_celery_accepts_pickle(local):
    local.configure(result_serializer="pickle")
    job = returns_witness.delay("a")
    flows = [chain(returns_witness.si("a"), echo.s()).delay(), chord([returns_witness.si("a")], echo.s()).delay()]
    for _ in range(12):  # A flow that cannot go on tries again for some minutes.
        local.drain()
        local.advance(600)
    assert [each.state for each in (job, *flows)] == ["SUCCESS", "FAILURE", "FAILURE"]
    for each in (job, *flows):
        with pytest.raises(IdemError, match="pickle"):
            each.get()
    assert (ledger.read("unpickled"), len(ledger.read("returned"))) == ([], 1)


@in_memory
@pytest.mark.parametrize("setting", ["accept_content", "result_accept_content"])
def test_either_of_celerys_settings_accepts_a_pickled_result(local, setting):
    local.configure(result_serializer="pickle", **{setting: ["json", "pickle"]})
    jobs = [echo.delay(1), chord([add.si(1, 2), add.si(3, 4)], echo.s()).delay()]
    local.drain()
    assert [job.get() for job in jobs] == [1, [3, 7]]
