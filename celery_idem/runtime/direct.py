"""A direct call, `charge(42)`: the same job as `.delay()` makes, run by the caller."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..compat import internals
from ..compat.overrides import with_app_headers
from ..errors import BadArguments, InProgress
from ..machine import attempts
from ..machine.attempts import Outcome
from ..machine.transaction import Transaction
from ..model import codec
from ..model.keys import PER_CALL
from ..model.runs import Run, Task
from . import eventloop
from .calls import TaskConfig, always_new
from .current import numbering, running
from .eager import eagerly
from .engine import Engine, joined
from .execution import Execution, LeaseLost, Replacing
from .recovery import reclaim_for_caller, recover


class DirectCall:
    """A call, and for a PER_CALL task the very objects that its body gets."""

    def __init__(self, config: TaskConfig, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            self.spec = config.spec(args, kwargs, {}, numbering())
        except BadArguments as error:
            if config.task.key is not PER_CALL:
                raise
            # Nobody can tell whether such arguments are those of an earlier attempt's call.
            self.spec = config.spec([None] * len(args), dict.fromkeys(kwargs), {}, always_new)
            self.spec.args = codec.unavailable(error)
        may_merge = self.spec.scope is None and not self.spec.numbered
        if may_merge and (headers := with_app_headers(config.task.app, config.name, args, kwargs, {})):
            self.spec.headers = codec.dumps(headers, what="The headers")
        if caller := running.get():
            self.spec.parent, self.spec.second_try = caller.job.id, caller.job.second_try
        self.objects = (list(args), dict(kwargs)) if self.spec.numbered else None


class AsFunction(Execution):
    """Runs a PER_CALL job for its caller. The caller's next attempt replays it only if nobody could tell."""

    def __init__(self, engine: Engine, job: Task, objects: tuple[list[Any], dict[str, Any]]) -> None:
        super().__init__(engine, job)
        self._objects = objects
        self._before, self._replayable = self._snapshot(), True
        if not self.secrets.add_stored(job.names, job.args, job.headers):
            named = {**dict(zip(job.names, objects[0], strict=False)), **objects[1]}
            self.secrets.add_call((), (), {k: v for k, v in named.items() if isinstance(v, str | int)}, "", False)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return self._objects

    def _snapshot(self) -> str:
        return codec.dump_result(self._objects, self.config.task.serializer, self.config.name)

    def _dump_result(self, value: Any) -> str:
        text = codec.dump_exactly(value) if self.config.result_serializer == "json" else super()._dump_result(value)
        self._replayable = text is not None and text[0] != codec.UNAVAILABLE and self._snapshot() == self._before
        return text or super()._dump_result(value)

    def _finish(self, tx: Transaction, outcome: Outcome) -> bool:
        if not self._replayable and (job := attempts.holding(tx, self.job)):
            job.frees_key = True
        return super()._finish(tx, outcome)


def call(engine: Engine, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    config = engine.configs[name]
    direct = DirectCall(config, args, kwargs)
    if not engine.transactions.is_open():
        if config.is_async and asyncio._get_running_loop():
            return eventloop.direct_call(engine, partial(_guarded, engine, direct))
        return _guarded(engine, direct)
    if not (config.task.atomic and engine.transactions.can_join()):
        raise RuntimeError(
            f"{name} was called inside a transaction, whose rollback would not undo it. "
            "Call it outside, send it with .delay(), or give it atomic=True."
        )
    with engine.transactions.atomic(nested=True) as store:
        outside = joined.set(store)
        try:
            return _guarded(engine, direct)
        finally:
            joined.reset(outside)


def lease(engine: Engine) -> AbstractContextManager[str]:
    """A token for the caller: inside a job that job's own, which its worker also renews and reports."""
    run = running.get()
    return nullcontext(run.job.token) if run and not run.done else engine.leases.hold()


def _guarded(engine: Engine, direct: DirectCall) -> Any:
    def borrow(tx: Transaction) -> Run:
        tx.new_work = True
        return attempts.borrow(tx, direct.spec, token)

    with lease(engine) as token, eagerly(engine):
        job = engine.transact(borrow).value
        if job.token != token and reclaim_for_caller(engine, job):
            job = engine.transact(borrow).value
        if job.token != token or not isinstance(job, Task):
            if job.succeeded and not job.being_undone:
                engine.count_skip(job)
                return engine.decode(job.result)
            raise attempts.refusal(job)
        if direct.objects:
            return _run(AsFunction(engine, job, direct.objects))
        _run(run := Execution(engine, job))
        assert run.outcome
        return engine.decode(run.outcome.result)  # What a replay will return: a list for a tuple, say.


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
