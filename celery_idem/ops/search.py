"""What the search box and `--search` take: `name=value`, the start of an id, or words."""

import re
import shlex
from contextlib import suppress
from dataclasses import replace

from ..api.lookup import get_job
from ..api.queries import Selection, is_same, needles_for
from ..errors import BadArguments, JobNotFound
from ..model.rows import Index
from ..model.runs import Run
from ..runtime.engine import Engine
from .masks import Shown
from .overview import lane_of

_SHORT_ID = re.compile(r"[0-9a-f]{8}[0-9a-f-]{0,27}")  # As lists show them. Fewer digits would match by chance.


def _arguments(text: str) -> dict[str, str]:
    """Empty unless the text is of the form `order_id=42` or `order_id=42 name="Ann Lee"`."""
    text = re.sub(r"\s*=\s*", "=", text)
    with suppress(ValueError):
        pairs = [term.removesuffix(",").partition("=") for term in shlex.split(text)]
        if all(name.isidentifier() and value for name, _, value in pairs):
            return {name: value for name, _, value in pairs}
    name, _, value = text.partition("=")
    return {name: value} if name.isidentifier() and value else {}


def searched(selection: Selection, text: str) -> Selection:
    """Narrow a selection to the jobs that show this. What is masked or hidden cannot be searched for."""
    if not (text := text.strip()):
        return selection
    engine, wanted, lower = selection.engine, _arguments(text), text.lower()
    words = re.compile(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", re.IGNORECASE)

    def has_arguments(record: Run) -> bool:
        visible = Shown(engine, record, brief=False).masks.visible
        return all(name in visible and is_same(visible[name], value) for name, value in wanted.items())

    def has_words(record: Run) -> bool:
        shown = Shown(engine, record, brief=False)
        error = shown.error if not record.has_members else ""
        by_id = _SHORT_ID.fullmatch(lower) and record.id.startswith(lower)
        return bool(by_id or words.search(f"{record.task}({shown.call}) {error}"))

    if wanted:
        return replace(selection, where=has_arguments, needles=needles_for(wanted.values()))
    # A task's name is in its index, and not in the data that a store can sift.
    needles, tasks = needles_for([text]), (lane_of(Index.parse(name)).task.lower() for name in engine.indexes())
    in_names = needles and any(needles[0] in task for task in tasks)
    return replace(selection, where=has_words, needles=() if in_names else needles)


def by_id(engine: Engine, id: str) -> Run:
    """The job with this id, or with the only one that starts so."""
    try:
        return get_job(id, engine.app).snapshot
    except JobNotFound:
        if not _SHORT_ID.fullmatch(start := id.lower()):
            raise
        found = [run for run in Selection(engine, needles=(start,)).scan() if run.id.startswith(start)]
        if not found:
            raise
    if len(found) > 1:
        raise BadArguments(f"Several ids start with {id}: {', '.join(run.id for run in found[:5])}. Give one in full.")
    return found[0]
