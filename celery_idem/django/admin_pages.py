"""The dashboard's three pages: the overview, a list or a search, and one job."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django import forms
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.http import urlencode
from django.utils.translation import gettext_lazy as _

from ..api.lookup import get_job
from ..errors import BadArguments, JobNotFound
from ..model.rows import FAILURE, MEMBER_STATES, NEVER
from ..model.runs import Flow
from ..ops import actions, details, lists, words
from ..ops.causes import causes
from ..ops.overview import Overview, lane_of
from ..ops.timeline import TOLD, timeline
from ..ops.timings import SAMPLE, timings
from ..runtime.engine import Engine
from . import workflow_admin
from .admin_forms import KINDS, SINCE, Filter, spelled

if TYPE_CHECKING:
    from .admin import JobAdmin


def overview(admin: "JobAdmin", request: HttpRequest, engine: Engine) -> HttpResponse:
    report = Overview(engine)
    window, bars = report.chart()
    peak = max(bar.succeeded + bar.failed for bar in bars)
    columns = []
    for number, bar in enumerate(bars):
        # A single failure must show beside thousands of successes.
        good, bad = (count and max(1.5, 98 * count / peak) for count in (bar.succeeded, bar.failed))
        columns.append({"bar": bar, "x": 10 * number, "good": good, "bad": bad})
    failures = causes(report)
    return admin._page(
        request,
        "overview",
        _("Jobs"),
        problems=report.problems(),
        warnings=report.warnings,
        paused=report.paused,
        pausable=report.pausable,
        total=report.total,
        tiles=[(state, count, report.flow_total.counts[state]) for state, count in report.total.counts.items()],
        causes=[cause for cause in failures if not cause.flow],
        flow_causes=[cause for cause in failures if cause.flow],
        tables=[("queue", _("Queue"), report.queues), ("task", _("Task"), report.tasks)],
        timings=timings(report),
        sample=SAMPLE,
        chart={
            "columns": columns,
            "peak": f"{peak:,}",
            "window": words.span(window),
            "step": words.span(window / len(bars)),
        },
    )


def jobs(admin: "JobAdmin", request: HttpRequest, engine: Engine) -> HttpResponse:
    form = Filter(request.GET)
    selection, terms, report = form.selection(), form.terms(), Overview(engine)
    if search := terms.get("search"):
        with suppress(JobNotFound):
            return HttpResponseRedirect(admin._url("change", get_job(search).snapshot.id))
    found = lists.read(engine, form.cleaned_data["found"].split(",")[: lists.ROWS])
    new, more = lists.first(selection, lists.ROWS - len(found), admin.patience / 3)
    found += new
    place = {**terms, "before": spelled(more)} if more else {}
    searching = more and len(found) < lists.ROWS
    if search and not more and len(found) == 1 and len(search) >= 8 and found[0].id.startswith(search.lower()):
        return HttpResponseRedirect(admin._url("change", found[0].id))
    if search:
        count = str(_("matching jobs")) if more or "older" in request.GET else words.jobs(len(found))
    else:
        count = words.jobs(lists.counted(selection))
    lanes = [lane_of(index) for index in report.firsts]

    def options(name: str, label: Any, values: Iterable[str]) -> list[tuple[str, Any]]:
        return [("", label), *((value, value) for value in sorted({*values, terms.get(name, "")} - {""}))]

    choices = {
        "state": (_("State"), form.fields["state"].widget.choices),
        "task": (_("Task"), options("task", _("Any task"), (lane.task for lane in lanes))),
        "queue": (_("Queue"), options("queue", _("Any queue"), (lane.queue for lane in lanes))),
        "error": (_("Error"), options("error", _("Any error"), (index.error for index in report.firsts))),
        "since": (_("Time"), SINCE.items()),
        "kind": (_("Kind"), KINDS.items()),
    }
    carried = {"found": ",".join(run.id for run in found), **({"older": ""} if "older" in request.GET else {})}
    return admin._page(
        request,
        "list",
        _("Find jobs"),
        offers=actions.DONE,
        terms=terms,
        choices=[(name, *choice, terms.get(name, "")) for name, choice in choices.items()],
        lines=[lists.line(engine, run) for run in found],
        events=timeline(engine, found) if search and not more and len(found) <= TOLD else [],
        count=count,
        back=f"{request.path}?{urlencode(terms)}" if "found" in request.GET else request.get_full_path(),
        searching=searching and urlencode({**place, **carried}),
        older=more and not searching and urlencode({**place, "older": ""}),
        task=terms.get("task") if terms.get("task") in report.pausable else None,
        paused=report.paused,
    )


def job(admin: "JobAdmin", request: HttpRequest, engine: Engine, id: str) -> HttpResponse:
    record, found = details.details(engine, id)
    if len(id) < 32 and record.id.startswith(id.lower()):  # Or each refresh would search for the short id again.
        return HttpResponseRedirect(admin._url("change", record.id))
    counts, context = record.counts, dict[str, Any]()
    if isinstance(record, Flow) and counts.members:
        tag = request.GET.get("members", FAILURE if counts.failed else "")
        try:
            after = forms.IntegerField(min_value=-1, max_value=NEVER).clean(request.GET.get("after", -1))
            forms.ChoiceField(choices=[(tag, tag) for tag in MEMBER_STATES], required=False).clean(tag)
        except forms.ValidationError as error:
            raise BadArguments(*error.messages) from None
        lines, more = lists.members(engine, record, tag, after)
        tabs = [(tag, f"{count:,}") for tag, count in zip(MEMBER_STATES, counts, strict=False) if count]
        context = {"lines": lines, "more": more, "tag": tag, "tabs": tabs, "shares": _shares(record)}
    context.update(workflow_admin.context(request, engine, record))
    context["offers"] = actions.offers(engine, record) if admin.has_act_permission(request) else []
    context["related"] = [(label, other) for label, others in _related(found) for other in others if other]
    events = timeline(engine, [record])
    context["events"] = events if len({event.job.id for event in events}) > 1 else []
    return admin._page(request, "job", f"{found.job.task} {record.id[:8]}", it=found, job=found.job, **context)


def _related(found: details.Details) -> list[tuple[Any, Iterable[lists.Line | None]]]:
    return [
        (_("Failed step"), [found.failed_step]),
        (_("Waits for"), found.waits_for),
        (_("Sent by"), [found.sender]),
        (_("Part of"), found.flows),
        (_("Undone by"), [found.undo]),
        (_("Undoes"), [found.undoes]),
        (_("Next run"), [found.successor]),
        (_("Opened"), found.batches),
    ]


def _shares(flow: Flow) -> list[tuple[str, float, float]]:
    """Each ended state's start and width in the progress bar, in percent."""
    shares, start = [], 0.0
    for tag, count in zip(MEMBER_STATES[1:], flow.counts[1:], strict=False):
        width = 100 * count / max(flow.size, 1)
        shares.append((tag, min(start, 99.5), count and max(width, 0.5)))
        start += width
    return shares
