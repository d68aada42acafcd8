"""What an operator can do, with the same checks and words in the dashboard and on the command line."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from time import monotonic

from ..api.queries import PAGE, Cursor, Selection, why_not_in_bulk
from ..errors import BadArguments, FlowError, InProgress, JobNotFound, Superseded
from ..machine import actions, interests
from ..machine.transaction import Transaction
from ..model import codec
from ..model.rows import WAITING, Phase
from ..model.runs import Chain, Run, Task
from ..runtime.calls import is_idempotent
from ..runtime.eager import eagerly
from ..runtime.engine import Engine
from . import lists, search
from .effects import Effect, Report, observe, observe_dropped
from .overview import Overview

DONE = {"retry": "Retried", "revoke": "Revoked", "forget": "Forgot", "resolve": "Resolved"}
WARNINGS = {
    "retry": "Failed and revoked jobs run again, and those that wait for a time run now.",
    "revoke": "They will not run, even if sent again. A body that has begun runs to its end or next checkpoint.",
    "forget": "Their records are deleted for good. If one is sent again it runs again, even if it had succeeded.",
    "resolve": "They count as succeeded, without running.",
}
_REFUSALS = {
    InProgress: "still running, or being undone",
    Superseded: "superseded by a later job with the same key",
    FlowError: "a workflow has handled the failure",
}


def parse_result(text: str, what: str = "The result") -> object:
    try:
        return json.loads(text.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise BadArguments(f'{what} must be JSON, such as null, 42 or "text" with its quotes: {error}') from None


@dataclass(frozen=True)
class Action:
    engine: Engine
    name: str
    result: object = None
    rewind: bool | None = None

    def _perform(self, tx: Transaction, job: Run) -> bool:
        serializer = self.engine.app.conf.result_serializer
        result = codec.dumps(self.result, serializer, "The result") if self.name == "resolve" else ""
        return actions.perform(tx, actions.Action(name=self.name, result=result, rewind=self.rewind), job)

    # Jobs that were picked one by one.

    def foresee(self, ids: Sequence[str]) -> Effect:
        """What `on_ids` would do now."""
        effect = Effect()
        self._decide([job for id in ids if (job := self._vetted(id, effect))], effect, commit=False)
        return effect

    def on_ids(self, ids: Sequence[str]) -> tuple[Effect, list[str]]:
        """Also returns the ids of the jobs that it has changed."""
        effect, changed = Effect(), []
        for id in dict.fromkeys(ids):
            if job := self._vetted(id, effect):
                changed += self._decide([job], effect, commit=True)
        return effect, changed

    def _vetted(self, id: str, effect: Effect) -> Run | None:
        try:
            job = search.by_id(self.engine, id)
        except JobNotFound as error:
            effect.skipped[id] = str(error)
            return None
        if self.name == "retry" and (step := lists.culprit(self.engine, job)) and self._fails_again(job):
            effect.skipped[id] = f"Nothing in {job} would run: it waits for {step}. Resolve or retry that step."
        return None if id in effect.skipped else job

    def _fails_again(self, flow: Run) -> bool:
        effect = Effect()
        changed = self._decide([flow], effect, commit=False)
        return bool(changed and not effect.starts.count and effect.notes)

    def _decide(self, picked: Sequence[Run], effect: Effect, commit: bool) -> list[str]:
        def decide(tx: Transaction) -> tuple[Transaction, dict[str, str], list[Run]]:
            tx.load(job.id for job in picked)
            flows = [flow for job in picked if (run := tx.get(job.id, Run)) for flow in interests.ancestors(tx, run)]
            return tx, {job.id: self._refusal(tx, job.id) for job in picked}, flows

        if commit:
            with eagerly(self.engine):
                tx, refusals, flows = self.engine.transact(decide).value
        else:
            tx, refusals, flows = self.engine.preview(decide)
        changed = [id for id, refusal in refusals.items() if not refusal]
        effect.skipped.update((id, refusal) for id, refusal in refusals.items() if refusal)
        self._observe(tx, changed, effect)
        if changed and self.name in ("retry", "resolve"):
            for run in (*(tx.peek(id, Run) for id in changed), *flows):
                if run and run.phase in (Phase.FAILED, Phase.CANCELLED) and run.has_members:
                    effect.note(_stays(run))
        return changed

    def _refusal(self, tx: Transaction, id: str) -> str:
        if not (job := tx.get(id, Run)) or job.phase is Phase.FORGOTTEN:
            return f"Job {id} has been forgotten"
        try:
            return "" if self._perform(tx, job) else f"There is nothing to {self.name} in {job}, which is {job.state}"
        except tuple(_REFUSALS) as error:
            return str(error)

    def _observe(self, tx: Transaction, changed: Sequence[str], effect: Effect) -> None:
        effect.changed += len(changed)
        observe(self.engine, tx, effect)
        for id in changed if self.name == "resolve" else ():
            if flow := tx.before(id, Run):
                observe_dropped(self.engine, tx, flow, effect)

    # All the jobs that match a filter.

    def foresee_filter(self, selection: Selection, seconds: float) -> tuple[Effect, int | None]:
        """What `on_filter` would do. If that takes too long to tell, also for how many of the jobs it is told."""
        effect, deadline, seen = Effect(), monotonic() + seconds, 0

        def decide(tx: Transaction) -> tuple[Transaction, dict[str, str]]:
            tx.load(job.id for job in page)
            # A flow that an earlier job has revived is no longer among those that match.
            jobs = (job for old in reversed(page) if (job := tx.get(old.id, Run)) and job.phase is old.phase)
            return tx, {job.id: self._bulk_refusal(tx, job, selection) for job in jobs}

        while True:
            page, more = lists.first(selection, PAGE, seconds)
            tx, reasons = self.engine.preview(decide)
            self._observe(tx, [id for id, reason in reasons.items() if not reason], effect)
            effect.skipped.update((id, reason) for id, reason in reasons.items() if reason)
            seen += len(page)
            if not more or monotonic() > deadline:
                return effect, seen if more else None
            selection = replace(selection, before=more)

    def on_filter(self, selection: Selection, report: Report) -> Iterator[Cursor | None]:
        """Act on a page at a time, and add to the report. Yields where to go on, if it can be left there."""
        tries: dict[Transaction, dict[str, str]] = {}  # A page's last try is the one that was committed.
        counted: set[str] = set()

        def act(tx: Transaction, job: Run) -> bool:
            reason = tries.setdefault(tx, {})[job.id] = self._bulk_refusal(tx, job, selection)
            return not reason

        for changed, place in selection.steps(act, stops=self.name in ("revoke", "forget")):
            if tries:
                (tx, reasons), effect = tries.popitem(), Effect()
                self._observe(tx, [id for id, reason in reasons.items() if not reason], effect)
                effect.changed = changed
                report.add(effect)
                left = Counter(reason for id, reason in reasons.items() if reason and id not in counted and place)
                report.left = dict(left + Counter(report.left))
                counted.update(id for id, reason in reasons.items() if reason)
            tries.clear()
            yield place

    def _bulk_refusal(self, tx: Transaction, job: Run, selection: Selection) -> str:
        if self.name == "retry" and (reason := why_not_in_bulk(tx, job)):
            return reason
        stays_failed = self.name == "retry" and job.phase is Phase.FAILED and job.counts.failed <= 1
        if (stays_failed or self.name == "resolve") and actions.unknown_step(tx, job):
            return "the outcome of a step is unknown, so act on that step"
        # A flow has its failed step's error, and resolving it too would skip the steps after that one.
        if self.name == "resolve" and job.has_members and job.task != selection.task:
            return "a flow is resolved only if the filter names it as the task"
        try:
            return "" if self._perform(tx, job) else f"nothing to {self.name} in the state {job.state}"
        except tuple(_REFUSALS) as error:
            return next(reason for kind, reason in _REFUSALS.items() if isinstance(error, kind))

    def sentences(self, report: Report) -> list[str]:
        return report.sentences(DONE[self.name], Overview(self.engine).paused if report.tasks else [])


def _stays(flow: Run) -> str:
    state = "failed" if flow.phase is Phase.FAILED else "revoked"
    if isinstance(flow, Chain) and flow.cursor < flow.reached:
        return f"{flow} stays {state}: it has undone its earlier steps. Retrying it runs those again."
    return f"{flow} stays {state}."


def offers(engine: Engine, job: Run) -> list[str]:
    """The actions that would change this job. `run` is the retry of one that waits for a time."""
    paused = job.phase in WAITING and job.task in Overview(engine).paused
    due_later = job.phase in (Phase.LATER, Phase.BACKOFF) or (job.phase is Phase.NEXT and job.due > engine.clock.now())
    mendable = job.phase in (Phase.FAILED, Phase.CANCELLED) or job.counts.failed or job.counts.cancelled
    undoing = isinstance(job, Task) and job.being_undone
    found = {
        "resume": paused,
        "run": due_later and not (paused or job.after),
        "retry": mendable and Action(engine, "retry").foresee([job.id]).changed,
        "resolve": not (job.succeeded or job.busy) and Action(engine, "resolve").foresee([job.id]).changed,
        "revoke": job.phase not in (Phase.SUCCEEDED, Phase.CANCELLED) and (job.ended or not job.revoked),
        "forget": not job.busy and (not undoing or Action(engine, "forget").foresee([job.id]).changed),
    }
    return [name for name, offered in found.items() if offered]


def set_paused(engine: Engine, pattern: str, paused: bool) -> list[str]:
    """Pause or resume the tasks that match a name or glob, and return their names."""
    known = Overview(engine).pausable
    known.update(name for name, task in engine.app.tasks.items() if is_idempotent(task))
    names = [pattern] if pattern in known else sorted(name for name in known if fnmatchcase(name, pattern))
    if not names:
        raise BadArguments(f"No task matches {pattern!r}. Give its full name, or a glob such as 'shop.*'.")
    for name in names:
        engine.transact(partial(actions.set_paused, task=name, paused=paused))
    return names
