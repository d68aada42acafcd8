"""Writes converted records to the new store, in commits of a bounded size."""

from msgspec.structs import replace

from ...errors import InProgress
from ...machine.transaction import Snapshot, Transaction, World
from ...model.keys import digest, nonce
from ...model.rows import Index, Lane, Phase
from ...stores import Change, Write

LOCK = digest("migration")
_INDEX = str(Index(Phase.FLAG, str(Lane("celery_idem.migration"))))


class Writer:
    """Only the command that began last can write. Another could overwrite a flow's members after workers have begun."""

    def __init__(self, world: World, now: int) -> None:
        self._world, self._now, self._version = world, now, nonce()[:8]
        self._set_lock(_INDEX)
        self._begin()

    def _begin(self) -> None:
        self.tx = Transaction(self._world, self._now, Snapshot(), guessing=True)

    def flush(self) -> None:
        if change := self.tx.change()[0]:
            change = replace(change, checks=[*change.checks, (LOCK, self._version)], new_work=True)
            conflicts = self._world.store.commit(change).conflicts
            # A commit that was sent twice conflicts with itself.
            if conflicts is not None and not any(row and row.version == change.version for row in conflicts.values()):
                raise InProgress("Another process is writing to the store, such as a second `idem migrate`.")
        self._begin()

    def close(self) -> None:
        self._set_lock("")

    def _set_lock(self, index: str) -> None:
        store = self._world.store
        while True:
            row = store.read([LOCK]).get(LOCK)
            if row.version == self._version and index if row else not index:
                return
            store.commit(Change(self._version, [Write(LOCK, row.version if row else "", index, self._now, "", "-")]))
