"""Tasks as classes and functions: base classes, methods of their own, and bodies that cannot be jobs."""

import asyncio
from contextvars import ContextVar

import pytest
from celery import Task

from celery_idem import ConfigError, IdemError, IdempotentTask

from ..support.tasks import echo
from .scripted import in_memory


@in_memory
def test_run_is_the_bare_function(local):
    with pytest.raises(IdemError, match="No job is running"):
        echo.run(1)


@in_memory
def test_a_generator_is_refused_instead_of_succeeding_without_a_run(local, site):
    def rows():
        yield

    async def async_rows():
        yield

    for body in (rows, async_rows):
        with pytest.raises(IdemError, match="is a generator"):
            site.app.task(body, base=IdempotentTask, shared=False).delay()


@in_memory
def test_a_class_based_task_may_use_ordinary_names_for_its_own_methods(local, site):
    class Mail(IdempotentTask):
        name = "mail"

        def body(self, user):
            return f"Dear {user}"

        def _send(self, text):
            return text.upper()

        def run(self, user):
            return self._send(self.body(user))

    job = site.app.register_task(Mail()).delay("Ann")
    assert (local.drain(), job.get()) == (1, "DEAR ANN")
    added = {name for name in set(dir(IdempotentTask)) - set(dir(Task)) if callable(getattr(IdempotentTask, name))}
    public = {"adelay", "aapply_async", "delay_many", "delay_on_commit", "apply_async_on_commit", "pause", "resume"}
    assert {name for name in added if "idem" not in name.lower() and not name.startswith("__")} == public


@in_memory
def test_a_base_class_that_would_be_skipped_is_refused(local, site):
    class Tenant(Task):
        def __call__(self, *args, **kwargs):
            return ["tenant", super().__call__(*args, **kwargs)]

    body = {"name": "import", "run": lambda self, n: n}
    with pytest.raises(ConfigError, match="must list Tenant before IdempotentTask"):
        type("Import", (IdempotentTask, Tenant), body)
    assert site.app.register_task(type("Import", (Tenant, IdempotentTask), body))(1) == ["tenant", 1]


@in_memory
def test_only_an_async_call_of_a_base_class_is_open_while_an_async_body_runs(local, site):
    inside = ContextVar("inside", default=False)

    class Returning(IdempotentTask):
        def __call__(self, *args):
            reset = inside.set(True)
            try:
                return self.run(*args)
            finally:
                inside.reset(reset)

    class Awaiting(IdempotentTask):
        async def __call__(self, *args):
            inside.set(True)
            return await self.run(*args)

    async def body(number):
        return inside.get()

    async def call(task):
        return await task(2)

    for base, expected in ((Returning, False), (Awaiting, True)):
        task = site.app.task(body, base=base, name=base.__name__, shared=False)
        job = task.delay(1)
        local.drain()
        assert (job.get(), asyncio.run(call(task)), task(3)) == (expected,) * 3


@in_memory
def test_update_state_reaches_the_result_backend_and_leaves_the_jobs_state_alone(local, site):
    local.configure(result_backend="cache+memory://")

    @site.app.task(base=IdempotentTask, shared=False, bind=True)
    def export(self):
        self.update_state(state="PROGRESS", meta={"rows": 5})
        result = site.app.AsyncResult(job.id)
        return [job.state, job.info, result.state, result.info]

    job = export.delay()
    local.drain()
    assert job.get() == ["STARTED", {"rows": 5}, "PROGRESS", {"rows": 5}]
