"""Which tasks this release keys in another way than 0.1.0 did."""

from contextlib import suppress

from ...api.events import import_task_modules
from ...errors import ConfigError
from ...model.keys import PER_CALL
from ...runtime.calls import TaskConfig, is_idempotent
from ...runtime.engine import Engine
from ...stores.format1 import Stage


def changed_keys(engine: Engine) -> dict[str, str]:
    """Each task's name, with the reason. Empty once the conversion has begun, as there is no way back then."""
    engine.transactions.old_outboxes()  # Raises if Django has yet to migrate. The next line fences an empty Redis.
    if engine.store.format1().stage() is not Stage.OPEN:
        return {}
    with suppress(ConfigError):
        engine.store.verify()
        return {}  # A new database has the old tables too, but empty.
    import_task_modules(engine.app)
    configs = [engine.configs[name] for name, task in sorted(engine.app.tasks.items()) if is_idempotent(task)]
    return {config.name: reason for config in configs if config.ttl and (reason := _reason(engine, config))}


def _reason(engine: Engine, config: TaskConfig) -> str:
    if config.task.key is PER_CALL:
        return ""
    if config.validate:
        return "it is now keyed by its validated models, so a call that has succeeded may run once more"
    if config.parameters.shifted and not callable(config.task.key):
        return "a decorator adds a positional argument, so its calls need a new spelling, and may run once more"
    if engine.scopes.in_use and (config.task.key or config.parameters.signature.parameters):
        return "its keys now have a scope, so a tenant's call raises KeyConflict while the equal old job is remembered"
    return ""
