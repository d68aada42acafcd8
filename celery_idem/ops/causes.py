"""Failures by task and by the class of their error, with the messages that the latest of them have."""

import re
from collections import defaultdict

from msgspec import Struct

from ..errors import OutcomeUnknown
from ..model.rows import STATES, Index, Phase
from ..model.runs import Run
from .masks import Shown
from .overview import Overview, lane_of
from .words import Count

DESCRIBED = 15  # So many causes get their messages.
SAMPLE = 100
MESSAGES = 4
# Ids, times and amounts. A number of three digits is kept after a word such as "status", where it is the cause.
_PARTICULARS = re.compile(
    r"(?i)((?:status|code|http|error|errno|answered|returned)\W{0,3}\d{1,3}\b)|[\w.@-]*[\d@][\w.@-]*"
)


class Message(Struct):
    text: str  # The latest of those that differ only in their numbers.
    count: int  # In the sample.
    id: str  # Of the job that has this very text.


class Cause(Struct):
    task: str
    state: str
    error: str  # Empty for jobs between retries, which are not filed by their error.
    count: Count
    flow: bool  # It mostly repeats the failure of a member.
    messages: list[Message] = []
    others: int = 0  # Jobs in the sample whose messages are left out.
    sample: int = 0

    @property
    def needs_a_person(self) -> bool:
        return self.error == OutcomeUnknown.__name__ and not self.flow


def causes(overview: Overview) -> list[Cause]:
    """Unknown outcomes come first and flows last, and otherwise the commonest."""
    groups: defaultdict[tuple[str, str, str], list[Index]] = defaultdict(list)
    for index in overview.on(Phase.FAILED, Phase.BACKOFF):
        groups[lane_of(index).task, STATES[index.phase], index.error].append(index)
    found = [
        Cause(*key, Count.sum(overview.counts[index] for index in indexes), key[0] in overview.flows)
        for key, indexes in groups.items()
    ]
    found.sort(key=lambda cause: (not cause.needs_a_person, cause.flow, -cause.count.number, cause.task))
    for cause in found[:DESCRIBED]:
        _describe(overview, cause, overview.latest(groups[cause.task, cause.state, cause.error], SAMPLE))
    return found


def _describe(overview: Overview, cause: Cause, runs: list[Run]) -> None:
    alike: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        alike[_PARTICULARS.sub(r"\1", str(run.error)[:300])].append(run)
    messages: dict[str, Message] = {}
    for same in sorted(alike.values(), key=len, reverse=True)[:MESSAGES]:
        text = Shown(overview.engine, same[0]).error  # Those who see only classes get one line for each.
        messages.setdefault(text, Message(text, 0, same[0].id)).count += len(same)
    cause.messages, cause.sample = list(messages.values()), len(runs)
    cause.others = len(runs) - sum(message.count for message in cause.messages)
