"""The dashboard's actions. Each says what it will do, and reports and logs what it did."""

from collections import Counter
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import msgspec
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from ..api.queries import Cursor
from ..errors import BadArguments
from ..ops import actions, lists, words
from ..ops.actions import DONE, Action
from ..ops.effects import Effect, Report
from ..runtime.engine import Engine
from .admin_forms import Filter, spelled

if TYPE_CHECKING:
    from .admin import JobAdmin

LISTED = 10


def act(admin: "JobAdmin", request: HttpRequest, engine: Engine) -> HttpResponse:
    post = request.POST
    form, name, whole = Filter(post), post.get("action", ""), post.get("scope") == "filter"
    if name not in DONE:
        raise BadArguments(f"{name!r} is not an action")
    ids = [] if whole else list(dict.fromkeys(post.getlist("id")))
    if not whole and not ids:
        return admin._back(request, _("Select some jobs first."), messages.WARNING)
    typed, mistake = post.get("result", ""), ""
    page = partial(admin._page, request, "confirm", _("Are you sure?"), action=name, ids=ids, terms=form.terms())
    page = partial(page, result=typed, back=admin._next(request))
    try:
        action = Action(engine, name, actions.parse_result(typed))
    except BadArguments as error:
        action, mistake = Action(engine, name), str(error)
    # Lists show the latest first. This way round a step is mended before its flow, which then goes on.
    ordered = ids[::-1]
    if "confirmed" not in post or mistake:
        seconds = admin.patience / 3
        effect, seen = action.foresee_filter(form.selection(), seconds) if whole else (action.foresee(ordered), None)
        if not whole and not effect.changed:
            return _refuse(admin, request, effect)
        if whole or mistake or name != "retry" or not effect.is_routine:
            found = lists.first(form.selection(), LISTED, seconds)[0] if whole else lists.read(engine, ids)
            count = lists.counted(form.selection(), seconds) if whole else words.Count(len(ids))
            response = page(
                effect=effect,
                count=words.jobs(count),
                foreseen=None if seen is None else words.Count(seen),
                left=Counter(effect.skipped.values()).most_common(),
                lines=[lists.line(engine, run) for run in found],
                unlisted=words.Count(max(0, count.number - len(found)), count.more) if whole else None,
                warning=actions.WARNINGS[name],
                mistake=mistake,
            )
            response.status_code = 400 if mistake else 200
            return response
    if whole:
        report, more = _on_filter(admin, request, action, form)
        said = " ".join(action.sentences(report))
        if more:
            return page(before=spelled(more), done=said, report=msgspec.json.encode(report).decode())
        if not (report.changed or report.left):
            said += f" {_('No job matches the filter any more.')}"
        return admin._back(request, said, messages.SUCCESS if report.changed else messages.WARNING)
    return _on_ids(admin, request, action, ordered)


def _refuse(admin: "JobAdmin", request: HttpRequest, effect: Effect) -> HttpResponse:
    return admin._back(
        request, " ".join(reason.rstrip(".") + "." for reason in effect.skipped.values()), messages.WARNING
    )


def _on_ids(admin: "JobAdmin", request: HttpRequest, action: Action, ids: list[str]) -> HttpResponse:
    (effect, changed), report = action.on_ids(ids), Report()
    for id in changed:
        admin._log(request, f"{DONE[action.name]} job {id}", None if action.name == "forget" else id)
    if not changed:
        return _refuse(admin, request, effect)
    for warning in (*effect.skipped.values(), *effect.notes):
        messages.warning(request, warning)
    report.add(effect)
    response = admin._back(request, " ".join(action.sentences(report)))
    if action.name == "forget" and response["Location"] == admin._url("change", ids[0]):
        response["Location"] = admin._url("list")
    return response


def _on_filter(admin: "JobAdmin", request: HttpRequest, action: Action, form: Filter) -> tuple[Report, Cursor | None]:
    try:
        report = msgspec.json.decode(request.POST.get("report", "{}"), type=Report)
    except msgspec.DecodeError as error:
        raise BadArguments(f"report: {error}") from None
    what = ", ".join(f"{name}={value}" for name, value in form.terms().items()) or "all"
    # Logged first, since this process may be killed half way.
    entry, earlier = admin._log(request, f"Began to {action.name} jobs: {what}"), report.changed
    deadline = monotonic() + admin.patience
    more = next(
        (place for place in action.on_filter(form.selection(), report) if place and monotonic() > deadline), None
    )
    entry.change_message = f"{DONE[action.name]} {words.jobs(report.changed - earlier)}: {what}"
    entry.object_repr = entry.change_message[:200]
    entry.save()
    return report, more


def pause(admin: "JobAdmin", request: HttpRequest, engine: Engine) -> HttpResponse:
    pausing = "pause" in request.POST
    names = actions.set_paused(engine, request.POST.get("pause" if pausing else "resume", ""), pausing)
    done = f"{'Paused' if pausing else 'Resumed'} {', '.join(names)}"
    admin._log(request, done)
    return admin._back(request, f"{done}.")
