"""Arguments and results. A large one is stored once, as a part of the run that made it, and others refer to it."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import json

from ..model import codec
from ..model.codec import REFERENCE, SECRET, is_reference
from ..model.interests import Interest
from ..model.masking import Secrets
from ..model.runs import Run, Task
from ..model.specs import Failure
from ..model.stored import encode
from ..stores import Part
from . import interests
from .transaction import MissingPart, Transaction

INLINE = 2000  # A longer value would be rewritten with every change of state.
LIST = "&"  # Begins a list of stored texts, some of which are references.


def store(tx: Transaction, run: Run, name: str, text: str) -> str:
    """The text to keep in one of the run's fields. The owner of a value stays for as long as a run refers to it."""
    if is_reference(text):
        if owner := tx.get(text[1:].partition("/")[0], Run):
            interests.save(tx, owner, Interest(flow=run.id, kind=run.kind))
        return text
    return text if len(text) <= INLINE else _put(tx, run, name, text, len(text))


def store_list(tx: Transaction, run: Run, name: str, texts: Sequence[str]) -> str:
    """The same for the list of a flow's members' results, whose runs stay for as long as the flow."""
    size = sum(int(text.rpartition("/")[2]) if is_reference(text) else len(text) for text in texts)
    if size > codec.LARGEST:
        return f"{codec.UNAVAILABLE}The group's results add up to more than 16 MiB; read them with .members()"
    if any(map(is_reference, texts)):
        return _put(tx, run, name, LIST + encode(texts) + SECRET * any(SECRET in text for text in texts), size)
    return store(tx, run, name, tx.world.join(texts))


def _put(tx: Transaction, run: Run, name: str, text: str, size: int) -> str:
    run.has_parts = True
    tx.put(Part(run.id, name, "", 0, text))
    return f"{REFERENCE}{run.id}/{name}/{size}" + SECRET * (SECRET in text)


def read(tx: Transaction, text: str) -> str:
    if is_reference(text):
        owner, name, _ = text[1:].split("/")
        text = tx.part_data(owner, name)
    return tx.world.join([read(tx, item) for item in json.decode(text[1:])]) if text.startswith(LIST) else text


def masked(tx: Transaction, run: Run, error: Failure) -> Failure:
    """For an error that comes from outside the body, such as an argument that was refused."""
    secrets = Secrets()
    if isinstance(run, Task):
        with suppress(MissingPart):
            secrets.add_stored(run.names, read(tx, run.args), run.headers, read(tx, run.given))
    return secrets.failure(error)
