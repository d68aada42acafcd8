"""Takes `retry()`, `revoke()` and the like into the store. They follow a transaction, as sends do."""

from collections.abc import Sequence

from ..errors import JobNotFound
from ..machine import actions
from ..machine.actions import Action
from ..machine.lookup import find
from ..machine.transaction import Transaction
from ..model.keys import new_id
from ..model.specs import JobSpec
from .eager import eagerly
from .engine import Engine
from .outbox import Entry, defer, has_action, undelivered


def act(engine: Engine, action: Action) -> bool:
    """Returns whether it changed anything. Inside a transaction: whether it would, as things stand."""

    def decide(tx: Transaction) -> bool:
        if not (run := find(tx, action.run)):
            raise JobNotFound(f"There is no job {action.run}, or the transaction that sends it is still open")
        action.key = run.key
        return actions.perform(tx, action, run)

    if not engine.transactions.is_open():
        with eagerly(engine):
            return engine.transact(decide).value
    try:
        # What the transaction has already asked for may give this action something to do.
        changes = engine.preview(decide) or has_action(engine, action.key)
    except JobNotFound:
        if not (sent := [spec for entry in undelivered(engine) for spec in _specs(entry) if spec.id == action.run]):
            raise
        action.key, changes = sent[0].key, True
    defer_actions(engine, [action])
    return changes


def defer_actions(engine: Engine, deferred: Sequence[Action]) -> None:
    for action in deferred:
        action.id = new_id()
    if deferred:
        defer(engine, Entry(actions=tuple(deferred)))


def _specs(entry: Entry) -> Sequence[JobSpec]:
    return [entry.feed.block] if entry.feed and entry.feed.block else entry.specs
