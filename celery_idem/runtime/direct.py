"""A direct call, `charge(42)`: the same job as `.delay()` makes, run by the caller."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..compat import internals
from ..errors import InProgress
from ..machine import attempts
from ..machine.transaction import Transaction
from ..model.runs import Run, Task
from ..model.specs import JobSpec
from .current import numbering, running
from .eager import eagerly
from .engine import Engine, joined
from .execution import Execution, LeaseLost, Replacing
from .recovery import reclaim_for_caller, recover


def call(engine: Engine, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    config = engine.configs[name]
    spec = config.spec(args, kwargs, {}, numbering())
    spec.parent = caller.job.id if (caller := running.get()) else ""
    if not engine.transactions.is_open():
        if not config.is_async:
            return _guarded(engine, spec)
        if asyncio._get_running_loop():
            return asyncio.to_thread(_in_thread, engine, spec)
        return engine.transactions.beside_async(partial(_guarded, engine, spec))
    if not (config.task.atomic and engine.transactions.can_join()):
        raise RuntimeError(
            f"{name} was called inside a transaction, whose rollback would not undo it. "
            "Call it outside, send it with .delay(), or give it atomic=True."
        )
    with engine.transactions.atomic(nested=True) as store:
        outside = joined.set(store)
        try:
            return _guarded(engine, spec)
        finally:
            joined.reset(outside)


def _in_thread(engine: Engine, spec: JobSpec) -> Any:
    try:
        return _guarded(engine, spec)
    finally:
        engine.transactions.tidy()  # The end of a request does not reach this thread's connections.


def lease(engine: Engine) -> AbstractContextManager[str]:
    """A token for the caller: inside a job that job's own, which its worker also renews and reports."""
    run = running.get()
    return nullcontext(run.job.token) if run else engine.leases.hold()


def _guarded(engine: Engine, spec: JobSpec) -> Any:
    def borrow(tx: Transaction) -> Run:
        tx.new_work = True
        return attempts.borrow(tx, spec, token)

    with lease(engine) as token, eagerly(engine):
        job = engine.transact(borrow).value
        if job.token != token and reclaim_for_caller(engine, job):
            job = engine.transact(borrow).value
        if job.succeeded and not job.being_undone:
            return engine.decode(job.result)
        if job.token != token or not isinstance(job, Task):
            raise attempts.refusal(job)
        return _run(Execution(engine, job))


def _run(run: Execution) -> Any:
    task, engine = run.config.task, run.engine
    reset = running.set(run)
    try:
        args, kwargs = engine.patiently(run.arguments)
        request = run.request(called_directly=True, args=args, kwargs=kwargs)
        with engine.scopes.entered(run.job.scope), internals.as_current(task, request):
            return run.execute(args, kwargs)
    except LeaseLost as error:
        raise InProgress(str(error)) from None
    except Replacing:  # A job that made this call must not take the replacement for its own.
        if run.job.ttl == 0 or joined.get():  # The next call would only run the body again.
            raise RuntimeError(f"{run.job} has replaced itself, so this call has no result. Use .delay().") from None
        raise InProgress(f"{run.job} has replaced itself. Call it again for the result, or use .delay().") from None
    except BaseException as error:
        if not run.done and not joined.get():  # Ctrl-C, say. The token may outlive this call.
            engine.patiently(partial(recover, engine, run.job.token, error, run.job.id))
        raise
    finally:
        running.reset(reset)
