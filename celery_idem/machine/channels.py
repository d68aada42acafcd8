"""Keeps the publications of keyed events, and hands them to workflows: each once to each key, in order.

Whoever publishes, or starts to wait, writes the channel's row. So of two that race, the second sees the first.
"""

from msgspec.structs import replace

from ..model.keys import digest
from ..model.rows import NEVER, SECOND
from ..model.stored import encode
from ..model.workflows import Channel, Published, Workflow, load_published
from ..stores import Part
from .transaction import Transaction

KEEP = 7 * 86400 * SECOND
PAGE = 100
PUBLISHED, WAITER, READER, OPEN = "posted", "waiter", "reader", "open"  # The tags of the parts.
_WORKFLOWS = digest("open workflows")  # Owns a part for each, placed by when it was sent.


def note_open(tx: Transaction, flow: Workflow) -> None:
    tx.put(Part(_WORKFLOWS, flow.id, OPEN, flow.sent_at, "1"))
    flow.has_parts = True


def note_ended(tx: Transaction, flow: Workflow, resumable: bool) -> None:
    """One that has failed still counts as open, or a retry after a week would find its webhook gone."""
    stop_waiting(tx, flow)
    flow.wait = None
    if not resumable:
        _delete(tx, _WORKFLOWS, flow.id)


def publish(tx: Transaction, id: str, name: str, value: str) -> None:
    """`name` is the same for equal publications."""
    channel = _open(tx, id)
    if not (old := tx.part(id, name)):
        channel.last += 1
        tx.put(Part(id, name, PUBLISHED, channel.last, encode(Published(at=tx.now, value=value))))
    elif load_published(old.data).at + KEEP <= tx.now:  # It is kept for older workflows, and new ones cannot see it.
        tx.put(replace(old, data=encode(Published(at=tx.now, value=value))))
        channel.last += 1


def take(tx: Transaction, flow: Workflow, id: str, by: int) -> str | None:
    """Consume the next publication for the workflow's key, unless that came after the time `by`."""
    if not (channel := tx.get(id, Channel)) or not channel.last:
        return None
    reader = tx.part(id, flow.key)
    after = reader.position if reader else 0
    while after < channel.last and (parts := tx.tagged(id, [PUBLISHED], after, 1)):
        published, after = load_published(parts[0].data), parts[0].position
        if 0 < by < published.at:
            break
        if published.at + KEEP > flow.sent_at:
            tx.put(Part(id, flow.key, READER, after, "1"))
            tx.touch(channel)
            return published.value
    return None


def start_waiting(tx: Transaction, flow: Workflow, id: str) -> None:
    channel = _open(tx, id)
    tx.put(Part(id, flow.id, WAITER, channel.last, "1"))


def stop_waiting(tx: Transaction, flow: Workflow) -> None:
    if flow.wait and flow.wait.listening and tx.part(id := flow.wait.channel, flow.id):
        _delete(tx, id, flow.id)
        _open(tx, id)


def advance(tx: Transaction, channel: Channel) -> None:
    """Wake those who began to wait before the latest publication, and drop what nobody can ask for any more."""
    waiters = tx.tagged(channel.id, [WAITER], -1, PAGE)
    woken = [waiter for waiter in waiters if waiter.position < channel.last]
    tx.load(waiter.name for waiter in woken)
    for waiter in woken:
        _delete(tx, channel.id, waiter.name)
        tx.notify(waiter.name)
    due = _prune(tx, channel) if channel.last else NEVER
    channel.due = tx.now if len(woken) == PAGE else due
    if channel.due == NEVER and not waiters:
        tx.delete(channel)


def _prune(tx: Transaction, channel: Channel) -> int:
    """Returns when to look again."""
    first = tx.tagged(channel.id, [PUBLISHED], -1, 1)
    if first and (expiry := load_published(first[0].data).at + KEEP) > tx.now:
        return expiry
    oldest = min((part.position for part in tx.tagged(_WORKFLOWS, [OPEN], -1, 1)), default=tx.now)
    parts, kept = tx.tagged(channel.id, [PUBLISHED], -1, PAGE), None
    for part in parts:
        if (expiry := load_published(part.data).at + KEEP) > min(oldest, tx.now):
            kept = part.position, expiry if expiry > tx.now else tx.now + KEEP
            break
        _delete(tx, channel.id, part.name)
    if not kept and len(parts) == PAGE:
        return tx.now
    readers = [part for part in tx.tagged(channel.id, [READER], -1, PAGE) if not kept or part.position < kept[0]]
    for part in readers:
        _delete(tx, channel.id, part.name)
    return tx.now if len(readers) == PAGE else kept[1] if kept else NEVER


def _open(tx: Transaction, id: str) -> Channel:
    channel = tx.get(id, Channel) or tx.create_own(Channel, id)
    tx.touch(channel)
    tx.notify(id)
    return channel


def _delete(tx: Transaction, owner: str, name: str) -> None:
    tx.put(Part(owner, name, "", 0, ""))
