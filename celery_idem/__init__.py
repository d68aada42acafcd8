"""The public names. Each is imported on first use, so that settings.py can import this package."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api.batch import Batch as Batch
    from .api.current import current_job as current_job
    from .api.events import Event as Event
    from .api.flows import chain as chain
    from .api.flows import chord as chord
    from .api.flows import group as group
    from .api.flows import step as step
    from .api.job import Job as Job
    from .api.lookup import get_job as get_job
    from .api.queries import find_jobs as find_jobs
    from .api.workflow import remember as remember
    from .api.workflow import sleep as sleep
    from .bridge.task import IdempotentTask as IdempotentTask
    from .bridge.task import idempotent_task as idempotent_task
    from .bridge.workflow_task import workflow as workflow
    from .errors import BadArguments as BadArguments
    from .errors import Cancelled as Cancelled
    from .errors import ConfigError as ConfigError
    from .errors import DamagedRecord as DamagedRecord
    from .errors import Deadlock as Deadlock
    from .errors import FlowError as FlowError
    from .errors import IdemError as IdemError
    from .errors import InProgress as InProgress
    from .errors import JobNotFound as JobNotFound
    from .errors import KeyConflict as KeyConflict
    from .errors import OutcomeUnknown as OutcomeUnknown
    from .errors import ResultUnavailable as ResultUnavailable
    from .errors import Snooze as Snooze
    from .errors import StoreRefused as StoreRefused
    from .errors import StoreUnavailable as StoreUnavailable
    from .errors import Superseded as Superseded
    from .model.keys import PER_CALL as PER_CALL
    from .model.limits import Limit as Limit
    from .model.retry import RetryPolicy as RetryPolicy
    from .model.runs import BatchStatus as BatchStatus
else:
    _MODULES = {
        "errors": "BadArguments Cancelled ConfigError DamagedRecord Deadlock FlowError IdemError InProgress "
        "JobNotFound KeyConflict OutcomeUnknown ResultUnavailable Snooze StoreRefused StoreUnavailable Superseded",
        "api.batch": "Batch",
        "api.flows": "chain chord group step",
        "api.events": "Event",
        "api.job": "Job",
        "api.lookup": "get_job",
        "model.keys": "PER_CALL",
        "model.limits": "Limit",
        "api.queries": "find_jobs",
        "model.runs": "BatchStatus",
        "model.retry": "RetryPolicy",
        "bridge.task": "IdempotentTask idempotent_task",
        "bridge.workflow_task": "workflow",
        "api.workflow": "remember sleep",
        "api.current": "current_job",
    }
    _HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value


# Under manage.py. The check for a missing app cannot be registered by that app.
if "django.core.checks" in sys.modules:
    import_module(".django.checks", __name__)
