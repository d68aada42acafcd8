"""One try at one atomic change. It hands out copies of records, and finds out by itself which were edited.

The commit fails if a record that was edited, or read with `get`, has changed in the store. `peek` reads without that.
Parts are not checked: whoever changes one in a way that matters to others also writes the row that they rely on.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ..conf import Settings
from ..errors import DamagedRecord
from ..model.housekeeping import Trash
from ..model.keys import digest, nonce
from ..model.records import dump, load
from ..model.rows import MEMBER_STATES, NEVER, PENDING, ZERO, Counts, Lane, Phase, Row
from ..model.runs import Batch, Flow, Record, Run
from ..model.specs import Failure, JobSpec
from ..model.workflows import Workflow
from ..stores import DROP_STEP, KEEP_DUE, Change, Claim, LimiterChange, Part, Store, Write

R = TypeVar("R", bound=Record)
MOST_ROWS, MOST_BYTES = 1000, 2**22  # Beyond either, work that can wait is left to the next commit.
_MOVES = {
    (old, new): Counts(*((state == new) - (state == old) for state in MEMBER_STATES))
    for old in ("", *MEMBER_STATES)
    for new in ("", *MEMBER_STATES)
}


class World(NamedTuple):
    """What decisions need from outside."""

    store: Store
    settings: Settings
    bind: Callable[[JobSpec, str, str], JobSpec]  # Keys a partial spec by a result and its identity.
    join: Callable[[Sequence[str]], str]  # Makes one stored list of stored results.


class MissingPart(DamagedRecord):
    """Unless the store is damaged, the part's owner was deleted after it was read."""


class Snapshot:
    """Records as the store last showed them. It lasts through all the tries of one decision."""

    def __init__(self, cached: Iterable[Record] = ()) -> None:
        self.records: dict[str, Record | None] = {}
        self.holders: dict[str, str] = {}  # For a key: the id of its current run, or "" if it has none.
        self.refusals: set[str] = set()  # As in a Reply.
        for record in cached:
            self.remember(record.id, record)
        self.unsure = set(self.records)  # Ids and keys that were cached or guessed, and not read.

    def remember(self, id: str, record: Record | None) -> None:
        if isinstance(old := self.records.get(id), Run) and self.holders.get(old.key) == id:
            del self.holders[old.key]
        self.records[id] = record
        if isinstance(record, Run) and record.current:
            self.holders[record.key] = id

    def learn(self, id: str, row: Row | None) -> None:
        self.remember(id, load(row) if row else None)
        self.unsure.difference_update((id, row.key) if row else (id,))

    def forget(self, id: str, row: Row | None) -> None:
        self.learn(id, row)
        self.remember(id, None)
        del self.records[id]


class Transaction:
    def __init__(self, world: World, now: int, snapshot: Snapshot, guessing: bool) -> None:
        self.world, self.now, self.guessing = world, now, guessing
        self.new_work = False
        self.claim: Claim | None = None
        self.limiters: dict[str, LimiterChange] = {}
        self.delivers = ""
        self.refusals = snapshot.refusals
        self.notified: dict[str, None] = {}
        self.signals: list[tuple[str, Run, Failure | None]] = []
        self.unclosed: list[JobSpec | Run] = []  # Calls that will never run, and ended runs, that Celery knows of.
        self.if_unrenewed: set[str] = set()
        self.if_unjoined: set[str] = set()
        self._snapshot, self._known = snapshot, snapshot.records
        self._records: dict[str, Record | None] = {}
        self._holders: dict[str, str] = {}
        self._free: set[str] = set()  # Keys that it has been told have no run.
        self._checked: set[str] = set()
        self._touched: set[str] = set()
        self._counts: dict[str, Counts] = {}
        self._ended_members: set[str] = set()
        self._parts: dict[tuple[str, str], Part] = {}
        self._read_parts: dict[tuple[str, str], Part | None] = {}
        self._drops: list[str] = []
        self._bytes = 0

    def tick(self) -> int:
        """The time, different on each call, so that an index keeps the order of arrival."""
        self.now += 1
        return self.now

    @property
    def full(self) -> bool:
        return len(self._records) > MOST_ROWS or self._bytes > MOST_BYTES

    @cached_property
    def firsts(self) -> dict[str, int]:
        """Each index that has rows, with its lowest `due`."""
        return self.world.store.indexes()

    def __contains__(self, id: str) -> bool:
        return id in self._records

    def load(self, ids: Iterable[str], guess: bool = False) -> None:
        """Read records in one round trip. `guess` presumes them absent: the commit finds out, for free."""
        missing = [id for id in ids if id and id not in self._known]
        if guess and self.guessing:
            self._snapshot.unsure.update(missing)
            self._known.update(dict.fromkeys(missing))
        elif missing:
            rows = self.world.store.read(missing)
            for id in missing:
                self._snapshot.learn(id, rows.get(id))

    def peek(self, id: str, kind: type[R], guess: bool = False) -> R | None:
        if id not in self._records:
            if not id:
                return None
            if id not in self._known:
                self.load((id,), guess)
            record = self._records[id] = (stored := self._known[id]) and replace(stored)
            if record and id in self._counts:
                record.counts = record.counts.plus(self._counts[id])
        record = self._records[id]
        return record if isinstance(record, kind) else None

    def before(self, id: str, kind: type[R]) -> R | None:
        """A record that has been read, as it was in the store."""
        return record if isinstance(record := self._known.get(id), kind) else None

    def get(self, id: str, kind: type[R], guess: bool = False) -> R | None:
        self._checked.add(id)
        return self.peek(id, kind, guess)

    def load_holders(self, keys: Iterable[str], guess: bool = False) -> None:
        """As `load`. Only whoever would then take a free key may `guess`, since it is the taking that finds out."""
        holders, unsure = self._snapshot.holders, self._snapshot.unsure
        missing = [key for key in keys if key not in holders or (not guess and key in unsure)]
        holders.update(dict.fromkeys(missing, ""))
        if guess and self.guessing:
            unsure.update(missing)
        elif missing:
            unsure.difference_update(missing)
            for row in self.world.store.holders(missing):
                if row.id in self._records:  # This try rests on an earlier read of it, so it will conflict.
                    self._checked.add(row.id)
                    holders[row.key] = row.id
                else:
                    self._snapshot.learn(row.id, row)

    def holder(self, key: str, guess: bool = False) -> Run | None:
        """The key's current run."""
        if key not in self._holders and not (guess and key in self._snapshot.holders):
            self.load_holders((key,), guess)
        id = self._holders.get(key) or self._snapshot.holders[key]
        if not id:
            self._free.add(key)
        run = self.get(id, Run) if id else None
        return run if run and run.current else None

    @property
    def misled(self) -> bool:
        """It took a key for free and has since read that key's run, so no conflict would show the mistake."""
        return any(map(self._snapshot.holders.get, self._free))

    def give_key(self, run: Run) -> None:
        run.current, self._holders[run.key] = True, run.id

    def create(self, record: R) -> R:
        """Add a record, or put it in the place of the one with its id. The id must be new, or have been read."""
        self._known.setdefault(record.id, None)
        if old := self.peek(record.id, Record):
            record.counts, record.version = old.counts, old.version
        self._records[record.id] = record
        return record

    def create_own(self, kind: type[R], id: str, phase: Phase = Phase.UPKEEP, task: str = "") -> R:
        """Add a piece of housekeeping that is due now."""
        self.load((id,), guess=True)
        lane = str(Lane(task or f"celery_idem.{kind.__struct_config__.tag}"))
        return self.create(kind(id=id, lane=lane, phase=phase, due=self.now))

    def delete(self, record: Record) -> None:
        self._records[record.id] = None
        if isinstance(record, Run) and (record.has_parts or record.counts.joined):
            size = record.size if isinstance(record, Flow | Workflow) else 0
            self.drop(record.id, 3 * size + record.counts.joined + 5)

    def drop(self, owner: str, at_most: int) -> None:
        """Delete an owner's parts, and leave to the sweeper those that are too many for one commit."""
        self._drops.append(owner)
        if at_most > DROP_STEP:
            trash = self.create_own(Trash, digest("trash", owner))
            trash.owner, trash.at_most = owner, at_most - DROP_STEP

    def uncheck(self, *ids: str) -> None:
        """The decision holds as of the moment when these were read, whatever has become of them since."""
        self._checked.difference_update(ids)

    def touch(self, record: Record) -> None:
        """Write a record although it is unchanged, so that other decisions which have read it are made again."""
        self._touched.add(record.id)

    def notify(self, id: str) -> None:
        """Have this flow, or piece of housekeeping, advanced before the commit."""
        self.notified[id] = None

    def signal(self, name: str, run: Run, error: Failure | None = None) -> None:
        self.signals.append((name, run, error))

    def add(self, id: str, counts: Counts) -> None:
        self._counts[id] = self._counts[id].plus(counts) if id in self._counts else counts
        if record := self._records.get(id):
            record.counts = record.counts.plus(counts)

    def put(self, part: Part) -> None:
        self._parts[part.owner, part.name] = part
        self._bytes += len(part.data)

    def put_counted(self, part: Part, old_tag: str) -> None:
        """Put a part whose tag is a member's state, and keep its owner's counts in step."""
        self.put(part)
        if old_tag != part.tag:
            self.add(part.owner, _MOVES[old_tag, part.tag])
            if old_tag == PENDING:
                self._ended_members.add(part.owner)
            elif part.tag == PENDING and (old_tag or not self._cannot_end(part.owner)):
                # Someone may be about to end it, having seen no open member, or to send this failed member again.
                self._touched.add(part.owner)

    def _cannot_end(self, id: str) -> bool:
        """A batch ends only once its stored count is 0, and getting there changes the version that is checked."""
        return id in self._checked and isinstance(old := self._known.get(id), Batch) and old.counts.open > 0

    def has_ended_member(self, id: str) -> bool:
        return id in self._ended_members

    def load_parts(self, owner: str, names: Iterable[str]) -> None:
        missing = [name for name in names if (owner, name) not in self._parts and (owner, name) not in self._read_parts]
        found = self.world.store.parts(owner, missing) if missing and self._is_stored(owner) else {}
        self._read_parts.update({(owner, name): found.get(name) for name in missing})

    def part(self, owner: str, name: str) -> Part | None:
        if not (part := self._parts.get((owner, name))):
            self.load_parts(owner, (name,))
            part = self._read_parts[owner, name]
        return part if part and part.data else None

    def fresh_part(self, owner: str, name: str) -> Part | None:
        """As `part`, read again, so that it is no older than the rows that this try has read."""
        self._read_parts.pop((owner, name), None)
        return self.part(owner, name)

    def part_data(self, owner: str, name: str) -> str:
        if part := self.part(owner, name):
            return part.data
        raise MissingPart(f"Job {owner} has lost its part {name!r}")

    def tagged(self, owner: str, tags: Sequence[str], after: int, limit: int) -> list[Part]:
        """Parts in order of position, as they will be after the commit."""
        edited = {part.name: part for part in self._parts.values() if part.owner == owner}
        stored = list_parts(self.world.store, owner, tags, after, limit + len(edited)) if self._is_stored(owner) else []
        self._read_parts.update({(owner, part.name): part for part in stored})
        parts = [part for part in stored if part.name not in edited]
        parts += [part for part in edited.values() if part.tag in tags and part.position > after]
        return sorted(parts, key=lambda part: part.position)[:limit]

    def _is_stored(self, id: str) -> bool:
        return self._known.get(id, True) is not None

    def _is_edited(self, id: str, new: Record | None) -> bool:
        old = self._known[id]
        if old and new and id in self._counts:
            old = replace(old, counts=new.counts)
        return new != old or (id in self._touched and new is not None)

    def written(self) -> list[Record]:
        return [record for id, record in self._records.items() if record and self._is_edited(id, record)]

    def ready(self) -> list[Run]:
        """The runs that it puts into their lanes."""
        runs = self._records.values()
        return [
            run for run in runs if isinstance(run, Run) and run.phase is Phase.READY and self._is_edited(run.id, run)
        ]

    def change(self) -> tuple[Change | None, list[Record]]:
        """What to commit, and the records that it writes."""
        edited = {id: record for id, record in self._records.items() if self._is_edited(id, record)}
        counts = [(id, add) for id, add in self._counts.items() if id not in edited and any(add)]
        acts = bool(edited or counts or self.claim or self._parts or self.limiters or self.delivers)
        unsure = self._snapshot.unsure
        checks = [
            (id, old.version if (old := self._known[id]) else "")
            for id in self._records
            if id not in edited and (id in unsure or (acts and id in self._checked))
        ]
        if not (acts or checks):
            return None, []
        writes, parts = [self._write(id, record) for id, record in edited.items()], list(self._parts.values())
        change = Change(nonce(6), writes, checks, parts, counts, self._drops, self.claim, self.new_work)
        if self.limiters or self.delivers:
            change.limiters, change.delivers = list(self.limiters.values()), self.delivers
        return change, [record for record in edited.values() if record]

    def _write(self, id: str, new: Record | None) -> Write:
        old = self._known[id]
        write = Write(id, old.version if old else "", "", 0, "", "")
        if old and id in self.if_unrenewed:
            write.was_due = old.due
        if old and id in self.if_unjoined:
            write.was_joined = old.counts.joined
        if new is None:
            return write
        # The store does not drain a written row. Its last member has ended here, or the others may have meanwhile.
        drained = old and (old.counts.open > 1 or (not new.counts.open and new.due >= NEVER))
        if drained and id in self._ended_members and new.phase is Phase.PARKED:
            new.due = self.now
        write.index, write.token, write.data, write.add = new.index, new.token, dump(new), self._counts.get(id, ZERO)
        leased = old and new.token and (old.token, old.due, old.index) == (new.token, new.due, write.index)
        write.due = KEEP_DUE if leased else new.due
        if isinstance(new, Run):
            write.started, write.sent_at = new.started, new.sent_at
            if new.current:
                write.key, write.takes_key = new.key, isinstance(old, Run) and not old.current
        return write


def list_parts(store: Store, owner: str, tags: Sequence[str], after: int, limit: int) -> list[Part]:
    # Open members are listed first, so one that ends meanwhile is seen twice, and never missed.
    found = {part.name: part for tag in tags for part in store.tagged(owner, tag, after, limit)}
    return sorted(found.values(), key=lambda part: part.position)[:limit]
