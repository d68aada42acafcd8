"""One try at one atomic change: reads records, collects edits, and turns them into a `Change`."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from secrets import token_urlsafe
from typing import NamedTuple

from ..conf import Settings
from ..errors import DamagedRecord
from ..model.keys import digest, nonce
from ..model.record import FAILURE, PENDING, REVOKED, SUCCESS, Failure, Kind, Lane, Order, Phase, Record
from ..stores import DROP_STEP, KEEP_DUE, ZERO, Change, Claim, Counts, Part, Store, Write

INLINE = 2000  # A longer value goes into a part, so that it is not rewritten with every change of state.
STASHED = "@"
TAGS = (PENDING, SUCCESS, FAILURE, REVOKED)  # In the order of Counts.
_STEPS = {
    (old, new): Counts(*((tag == new) - (tag == old) for tag in TAGS)) for old in ("", *TAGS) for new in ("", *TAGS)
}


class World(NamedTuple):
    """What decisions need from outside."""

    store: Store
    settings: Settings
    bind: Callable[[Order, str, str], Order]  # Completes a partial order with a result and its identity.
    join: Callable[[Sequence[str]], str]  # Makes one stored list of stored results.


class Txn:
    """`known` holds records as the store last showed them. Those in `unsure` are checked if they are used."""

    def __init__(
        self, world: World, now: int, known: dict[str, Record | None], unsure: set[str], guessing: bool
    ) -> None:
        self.world = world
        self.now = now
        self.known = known
        self.unsure = unsure
        self.guessing = guessing
        self.new_work = False
        self.claim: Claim | None = None
        self.records: dict[str, Record | None] = {}
        self.saved: dict[str, None] = {}
        self.stirred: dict[str, None] = {}
        self.news: list[tuple[str, Record, Failure | None]] = []
        self.if_unrenewed: set[str] = set()
        self._created: set[str] = set()
        self._settled: set[str] = set()
        self._counts: dict[str, Counts] = {}
        self._parts: dict[tuple[str, str], Part] = {}
        self._drops: list[str] = []

    def tick(self) -> int:
        """The time, different on each call, so that a shelf keeps the order of arrival."""
        self.now += 1
        return self.now

    def load(self, ids: Iterable[str], guess: bool = False) -> None:
        """Read records in one round trip. `guess` presumes them absent: the commit finds out, for free."""
        missing = [id for id in ids if id not in self.known]
        if guess and self.guessing:
            self.unsure.update(missing)
            self.known.update(dict.fromkeys(missing))
        elif missing:
            rows = self.world.store.read(missing)
            self.known.update({id: Record.load(rows[id]) if id in rows else None for id in missing})

    def get(self, id: str, guess: bool = False) -> Record | None:
        if id not in self.records:
            if id not in self.known:
                self.load((id,), guess)
            record = self.records[id] = copy(self.known[id])
            if record and id in self._counts:
                record.counts = record.counts.plus(self._counts[id])
        return self.records[id]

    def check(self, id: str) -> None:
        """Commit only if this record, which was read, is still the same."""
        self.unsure.add(id)

    def save(self, record: Record) -> None:
        self.saved[record.id] = None

    def create(self, record: Record) -> Record:
        """Start a key afresh, in place of any record that it has."""
        self.delete(record.id)
        self.records[record.id] = record
        self._created.add(record.id)
        return record

    def delete(self, id: str) -> None:
        old = self.get(id, guess=True)
        self.records[id] = None
        self.saved[id] = None
        self._counts.pop(id, None)
        if old and old.has_parts:
            self.drop(old.run, 3 * old.size + 2)

    def drop(self, owner: str, at_most: int) -> None:
        """Delete an owner's parts, and leave to the sweeper those that are too many for one step."""
        self._drops.append(owner)
        if at_most > DROP_STEP:
            trash = self.system(digest("trash", owner), Kind.TRASH, Phase.UPKEEP)
            trash.owner, trash.cursor = owner, at_most - DROP_STEP

    def system(self, id: str, kind: Kind, phase: Phase, task: str = "") -> Record:
        lane = str(Lane(task or kind.task))
        return self.create(Record(id=id, lane=lane, kind=kind, phase=phase, due=self.now, run=nonce()))

    def stir(self, id: str) -> None:
        """Have this flow or gate advanced before the commit."""
        self.stirred[id] = None

    def tell(self, signal: str, record: Record, error: Failure | None = None) -> None:
        self.news.append((signal, record, error))

    def add(self, id: str, counts: Counts) -> None:
        self._counts[id] = self._counts[id].plus(counts) if id in self._counts else counts
        if record := self.records.get(id):
            record.counts = record.counts.plus(counts)

    def put(self, part: Part, counted_in: str = "", old_tag: str = "") -> None:
        self._parts[part.owner, part.name] = part
        if counted_in and old_tag != part.tag:
            self.add(counted_in, _STEPS[old_tag, part.tag])
            if old_tag == PENDING:
                self._settled.add(counted_in)

    def part(self, owner: Record, name: str) -> Part | None:
        part = self._parts.get((owner.run, name)) or self.world.store.parts(owner.run, [name]).get(name)
        return part if part and part.data else None

    def tagged(self, owner: Record, tags: Sequence[str], after: int, limit: int) -> list[Part]:
        """Parts in order of position, as they will be after the commit."""
        edited = {part.name: part for part in self._parts.values() if part.owner == owner.run}
        stored = (
            [] if owner.id in self._created else list_parts(self.world.store, owner, tags, after, limit + len(edited))
        )
        parts = [part for part in stored if part.name not in edited]
        parts += [part for part in edited.values() if part.tag in tags and part.position > after]
        return sorted(parts, key=lambda part: part.position)[:limit]

    def stash(self, owner: Record, name: str, text: str) -> str:
        if len(text) <= INLINE:
            return text
        owner.has_parts = True
        self.put(Part(owner.run, name, "", 0, text))
        return STASHED

    def value(self, owner: Record, name: str) -> str:
        """A record's `args` or `result`, wherever it is kept."""
        edited = self._parts.get((owner.run, name))
        return edited.data if edited and getattr(owner, name) == STASHED else unstash(self.world.store, owner, name)

    def change(self) -> Change | None:
        checks = [(id, _version(self.known[id])) for id in self.records if id in self.unsure and id not in self.saved]
        counts = [(id, add) for id, add in self._counts.items() if id not in self.saved and any(add)]
        writes = [write for id in self.saved if (write := self._write(id))]
        if not (writes or checks or counts or self.claim or self._parts):
            return None
        parts = list(self._parts.values())
        return Change(token_urlsafe(6), writes, checks, parts, counts, self._drops, self.claim, self.new_work)

    def _write(self, id: str) -> Write | None:
        old, new = self.known[id], self.records[id]
        was_due = old.due if old and id in self.if_unrenewed else 0
        if new is None:
            return Write(id, old.version, "", 0, "", "", was_due=was_due) if old else None
        if id in self._settled and new.phase is Phase.PARKED and new.kind in (Kind.GROUP, Kind.BATCH, Kind.TAIL):
            # Other members may have ended since its counts were read, and a written row is not drained.
            new.due = self.now
        shelf = new.shelf
        leased = old and new.token and (old.token, old.due, old.shelf) == (new.token, new.due, shelf)
        due, add = KEEP_DUE if leased else new.due, self._counts.get(id, ZERO)
        return Write(id, _version(old), shelf, due, new.token, new.dump(), add, id in self._created, was_due)

    def written(self) -> list[Record]:
        return [record for id in self.saved if (record := self.records[id])]


def _version(record: Record | None) -> str:
    return record.version if record else ""


def list_parts(store: Store, owner: Record, tags: Sequence[str], after: int, limit: int) -> list[Part]:
    # Open members are listed first, so one that ends meanwhile is seen twice, never missed.
    found = {part.position: part for tag in tags for part in store.tagged(owner.run, tag, after, limit)}
    return [found[position] for position in sorted(found)[:limit]]


class Moved(DamagedRecord):
    """A record's part is gone. Unless the store is damaged, the record was replaced after it was read."""


def unstash(store: Store, owner: Record, name: str) -> str:
    text: str = getattr(owner, name)
    if text != STASHED:
        return text
    if part := store.parts(owner.run, [name]).get(name):
        return part.data
    raise Moved(f"{owner} has lost its {name}")
