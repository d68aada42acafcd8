"""The names that Celery and kombu do not promise to keep, and a check that this installation has them all.

Without it, an override of a method that was renamed would stop applying in silence.
"""

from collections.abc import Iterator
from inspect import iscode, isfunction, unwrap
from pkgutil import resolve_name
from typing import Any

import celery
import kombu

from ..errors import ConfigError

# Attributes of a module or a class, and keys of a registry.
DEFINED = {
    "celery._state": "_get_active_apps _task_stack get_current_app get_current_worker_task",
    "celery.app.amqp:AMQP": "_producer_pool send_task_message",
    "celery.app.base:Celery": "_connection _fixups _pool uses_utc_timezone",
    "celery.app.task:Task": "Strategy __trace__ _get_exec_options pop_request push_request request_stack",
    "celery.app.trace": "TraceInfo build_tracer trace_ok_t",
    "celery.concurrency.base:BasePool": "info maintain_pool stop terminate_job",
    "celery.fixups.django:DjangoFixup": "worker_fixup",
    "celery.fixups.django:DjangoWorkerFixup": "close_database",
    "celery.local:Proxy": "_get_current_object",
    "celery.utils.dispatch.signal:Signal": "_live_receivers",
    "celery.utils.threads:_LocalStack": "__ident_func__ stack",
    "celery.worker.consumer.consumer:Consumer": "_limit_task",
    "celery.worker.control:Panel.data": "revoke terminate",
    "celery.worker.request:Request": "_announce_cancelled _announce_revoked acknowledge acknowledged "
    "execute_using_pool message on_accepted on_failure on_success on_timeout reject request_dict send_event terminate "
    "time_start worker_pid",
    "celery.worker.state": "active_requests requests reserved_requests should_stop should_terminate task_ready "
    "revoked_stamps task_reserved",
    "celery.worker.strategy": "hybrid_to_proto2 proto1_to_proto2",
    "celery.worker.worker:WorkController": "wait_for_soft_shutdown",
    "kombu.transport.virtual:QoS": "ack",
}
if celery.VERSION[:2] >= (5, 7):
    DEFINED["celery.app.task:Task"] += " _dump_pydantic_arguments"

# Attributes that only instances have. They show in the code of the module's or the class's functions.
MENTIONED = {
    "celery.app.autoretry": "_orig_run",
    "celery.app.base:Celery": "__header__ _backend_cache",
    "celery.backends.asynchronous:AsyncBackendMixin": "_cache",
    "celery.worker.consumer.consumer:Consumer": "connection_errors controller disable_rate_limits event_dispatcher "
    "on_task_request task_buckets task_consumer",
    "kombu.messaging:Consumer": "_active_tags",
}


def verify() -> None:
    if names := ", ".join(_missing()):
        raise ConfigError(
            f"celery-idem needs {names}, which Celery {celery.__version__} with kombu {kombu.__version__} does not "
            "have. Upgrade celery-idem, or go back to the versions of Celery and kombu that you had before."
        )


def _missing() -> Iterator[str]:
    for table, names_in in ((DEFINED, _defined), (MENTIONED, _mentioned)):
        for path, names in table.items():
            try:
                present = names_in(resolve_name(path))
            except (ImportError, AttributeError):
                present = set()
            yield from (f"{path.replace(':', '.')}.{name}" for name in names.split() if name not in present)


def _defined(owner: Any) -> set[Any]:
    return set(owner if isinstance(owner, dict) else dir(owner))


def _mentioned(owner: Any) -> set[Any]:
    functions = [unwrap(value) for value in vars(owner).values() if isfunction(value)]
    names: list[Any] = [function.__code__ for function in functions if isfunction(function)]
    for name in names:
        if iscode(name):
            names += name.co_names + name.co_consts
        elif isinstance(name, tuple):  # Older Pythons keep a literal dict's keys in one.
            names += name
    return {name for name in names if isinstance(name, str)}
