"""The dashboard. Its pages read the store, whichever it is; the model only lends its permissions and address."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.http import url_has_allowed_host_and_scheme, urlencode
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_POST, require_safe

from ..api.job import find, get_job
from ..api.queries import TOP, Cursor, Selection, find_jobs
from ..errors import BadArguments, IdemError, JobNotFound
from ..model.rows import FAILURE, MEMBER_STATES, NEVER, Phase
from ..model.runs import Flow, Run
from ..ops import actions, details, words
from ..ops.overview import CAUSES, Overview, lane_of
from ..runtime.engine import Engine
from . import workflow_admin
from .models import Job

READS = 1000  # Records that one page of a search looks through.
PATIENCE = 10  # Seconds after which an action on a filter goes on in a new request.
SINCE = {"": _("Any time"), "900": _("Last 15 minutes"), "3600": _("Last hour"), "86400": _("Last 24 hours")}
View = Callable[..., HttpResponse]


class Filter(forms.Form):
    task = forms.CharField(required=False)
    state = forms.ChoiceField(required=False, choices=[("", _("Any state")), *((s, s.title()) for s in words.ORDER)])
    queue = forms.CharField(required=False)
    error = forms.CharField(required=False)
    since = forms.ChoiceField(required=False, choices=SINCE)
    search = forms.CharField(required=False)
    before = forms.RegexField(r"^[0-9]{1,16}-[0-9a-f-]{32,36}$", required=False)

    def terms(self) -> dict[str, str]:
        """What was asked for, without the place in the list."""
        if not self.is_valid():
            raise BadArguments(" ".join(f"{name}: {errors[0]}" for name, errors in self.errors.items()))
        return {name: value for name, value in self.cleaned_data.items() if value and name != "before"}

    def selection(self) -> Selection:
        terms: dict[str, Any] = self.terms()
        search, since = terms.pop("search", ""), terms.pop("since", None)
        time, _, id = self.cleaned_data["before"].partition("-")
        selection = details.searched(find_jobs(**terms, since=since and int(since)), search)
        return replace(selection, before=min((int(time), id), TOP)) if id else selection


@admin.register(Job)
class JobAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_delete_permission = has_change_permission

    def has_act_permission(self, request: Any) -> bool:
        return bool(self.has_view_permission(request) and request.user.has_perm("celery_idem.act_on_job"))

    def get_urls(self) -> list[URLPattern]:
        # The admin's index and its log link to the names "changelist" and "change".
        views: list[tuple[str, str, View]]
        views = [("", "changelist", self.overview), ("list/", "list", self.jobs), ("<path:id>/", "change", self.job)]
        posts: list[tuple[str, str, View]] = [("act/", "act", self.act), ("pause/", "pause", self.pause)]
        posts.append(("steer/", "steer", partial(workflow_admin.steer, self)))
        return [
            path(route, self.admin_site.admin_view(method(self._guarded(view, may))), name=f"celery_idem_job_{name}")
            for routes, method, may in (
                (posts, require_POST, self.has_act_permission),
                (views, require_safe, self.has_view_permission),
            )
            for route, name, view in routes
        ]

    def _guarded(self, view: View, may: Callable[[HttpRequest], bool]) -> View:
        def guarded(request: HttpRequest, **kwargs: str) -> HttpResponse:
            if not may(request):
                raise PermissionDenied
            try:
                return view(request, Engine.of(), **kwargs)
            except IdemError as error:
                response = self._page(request, "base", _("Jobs"), trouble=str(error))
                statuses = {JobNotFound: 404, BadArguments: 400}
                response.status_code = statuses.get(type(error), 503)
                return response

        # The store commits by itself: a request's transaction would lock it out of SQLite, and could lose the log.
        for alias in connections:
            transaction.non_atomic_requests(alias)(guarded)
        return guarded

    def _url(self, name: str, *args: str) -> str:
        return reverse(f"admin:celery_idem_job_{name}", args=args, current_app=self.admin_site.name)

    def _page(self, request: Any, name: str, title: Any, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        context.update(self.admin_site.each_context(request), title=title, may_act=self.has_act_permission(request))
        context.update(states=words.ORDER, is_nav_sidebar_enabled=False)
        return TemplateResponse(request, f"celery_idem/{name}.html", context)

    def overview(self, request: HttpRequest, engine: Engine) -> HttpResponse:
        report = Overview(engine)
        window, bars = report.chart()
        peak = max(bar.succeeded + bar.failed for bar in bars)
        columns = []
        for number, bar in enumerate(bars):
            # A single failure must show beside thousands of successes.
            good, bad = (count and max(1.5, 98 * count / peak) for count in (bar.succeeded, bar.failed))
            columns.append({"bar": bar, "x": 10 * number, "good": good, "bad": bad})
        return self._page(
            request,
            "overview",
            _("Jobs"),
            problems=report.problems(),
            warnings=report.warnings,
            paused=report.paused,
            pausable=report.pausable,
            total=report.total,
            causes=report.causes[:CAUSES],
            more_causes=len(report.causes[CAUSES:]),
            tables=[("queue", _("Queue"), report.queues), ("task", _("Task"), report.tasks)],
            chart={
                "columns": columns,
                "peak": f"{peak:,}",
                "window": words.span(window),
                "step": words.span(window / len(bars)),
            },
        )

    def jobs(self, request: HttpRequest, engine: Engine) -> HttpResponse:
        form = Filter(request.GET)
        selection, terms, report = form.selection(), form.terms(), Overview(engine)
        if "search" in terms:
            with suppress(JobNotFound):
                return HttpResponseRedirect(self._url("change", get_job(terms["search"]).snapshot.id))
        lines, more = details.lines(selection, reads=READS)
        lanes = [lane_of(index) for index in report.firsts]

        def options(name: str, label: Any, found: Iterable[str]) -> list[tuple[str, Any]]:
            return [("", label), *((value, value) for value in sorted({*found, terms.get(name, "")} - {""}))]

        choices = {
            "state": (_("State"), form.fields["state"].widget.choices),
            "task": (_("Task"), options("task", _("Any task"), (lane.task for lane in lanes))),
            "queue": (_("Queue"), options("queue", _("Any queue"), (lane.queue for lane in lanes))),
            "error": (_("Error"), options("error", _("Any error"), (index.error for index in report.firsts))),
            "since": (_("Time"), SINCE.items()),
        }
        return self._page(
            request,
            "list",
            _("Find jobs"),
            offers=actions.DONE,
            terms=terms,
            choices=[(name, *choice, terms.get(name, "")) for name, choice in choices.items()],
            lines=lines,
            count=_count(selection),
            older=more and urlencode({**terms, "before": _spelled(more)}),
            task=terms.get("task") if terms.get("task") in report.pausable else None,
            paused=report.paused,
        )

    def job(self, request: HttpRequest, engine: Engine, id: str) -> HttpResponse:
        record, found = details.details(engine, id)
        counts, context = record.counts, {}
        if isinstance(record, Flow) and counts.members:
            tag = request.GET.get("members", FAILURE if counts.failed else "")
            try:
                after = forms.IntegerField(min_value=-1, max_value=NEVER).clean(request.GET.get("after", -1))
                forms.ChoiceField(choices=[(tag, tag) for tag in MEMBER_STATES], required=False).clean(tag)
            except forms.ValidationError as error:
                raise BadArguments(*error.messages) from None
            lines, more = details.members(engine, record, tag, after)
            tabs = [(tag, f"{count:,}") for tag, count in zip(MEMBER_STATES, counts, strict=False) if count]
            context = {"lines": lines, "more": more, "tag": tag, "tabs": tabs, "shares": _shares(record)}
        context.update(workflow_admin.context(request, engine, record))
        title = f"{found.job.task} {record.id[:8]}"
        return self._page(request, "job", title, it=found, job=found.job, offers=_offers(record), **context)

    def act(self, request: HttpRequest, engine: Engine) -> HttpResponse:
        form, action, whole = Filter(request.POST), request.POST.get("action"), request.POST.get("scope") == "filter"
        if action not in actions.DONE:
            raise BadArguments(f"{action!r} is not an action")
        ids = [] if whole else request.POST.getlist("id")
        if not whole and not ids:
            return self._back(request, _("Select some jobs first."), messages.WARNING)
        unknown = sum(job.unknown for id in ids if (job := engine.transact(partial(find, id=id)).value))
        ask = partial(
            self._page,
            request,
            "confirm",
            _("Are you sure?"),
            action=action,
            ids=ids,
            terms=form.terms(),
            warning=actions.WARNINGS[action],
            unknown=unknown,
            result=request.POST.get("result", ""),
            back=self._next(request),
        )
        if "confirmed" not in request.POST and (whole or unknown or action != "retry"):
            return ask(count=words.jobs(len(ids)) if ids else _count(form.selection()))
        result = actions.parse_result(request.POST.get("result", ""))
        if whole:
            changed, more = self._act_on_filter(request, form, action, result)
            done = f"{actions.DONE[action]} {words.jobs(changed)}."
            return ask(before=_spelled(more), done=done, changed=changed) if more else self._back(request, done)
        changed = 0
        # Lists show the latest first. This way round a step is mended before its flow, which then goes on.
        for id, refusal in actions.by_ids(engine, action, ids[::-1], result):
            if refusal:
                messages.warning(request, refusal)
            else:
                changed += 1
                self._log(request, f"{actions.DONE[action]} job {id}", None if action == "forget" else id)
        response = self._back(request, f"{actions.DONE[action]} {words.jobs(changed)}.")
        if action == "forget" and changed and response["Location"] == self._url("change", ids[0]):
            response["Location"] = self._url("list")
        return response

    def _act_on_filter(
        self, request: HttpRequest, form: Filter, action: str, result: object
    ) -> tuple[int, Cursor | None]:
        earlier = request.POST.get("changed", "")[:12]
        what = ", ".join(f"{name}={value}" for name, value in form.terms().items()) or "all"
        # Logged first, since this process may be killed half way.
        entry = self._log(request, f"Began to {action} jobs: {what}")
        changed, more, deadline = 0, None, monotonic() + PATIENCE
        for number, place in actions.by_filter(form.selection(), action, result):
            changed += number
            if place and monotonic() > deadline:
                more = place
                break
        entry.change_message = f"{actions.DONE[action]} {words.jobs(changed)}: {what}"
        entry.object_repr = entry.change_message[:200]
        entry.save()
        return changed + (int(earlier) if earlier.isdecimal() else 0), more

    def pause(self, request: HttpRequest, engine: Engine) -> HttpResponse:
        pausing = "pause" in request.POST
        names = actions.set_paused(engine, request.POST.get("pause" if pausing else "resume", ""), pausing)
        done = f"{'Paused' if pausing else 'Resumed'} {', '.join(names)}"
        self._log(request, done)
        return self._back(request, f"{done}.")

    def _log(self, request: Any, text: str, id: str | None = None) -> LogEntry:
        return LogEntry.objects.create(
            user_id=request.user.pk,
            content_type=ContentType.objects.get_for_model(Job),
            object_id=id,
            object_repr=text[:200],
            action_flag=CHANGE,
            change_message=text,
        )

    def _back(self, request: HttpRequest, text: Any, level: int = messages.SUCCESS) -> HttpResponse:
        messages.add_message(request, level, text)
        return HttpResponseRedirect(self._next(request))

    def _next(self, request: HttpRequest) -> str:
        url = request.POST.get("next", "")
        return url if url.startswith("/") and url_has_allowed_host_and_scheme(url, None) else self._url("changelist")


def _spelled(place: Cursor) -> str:
    return f"{place[0]}-{place[1]}"


def _count(selection: Selection) -> str:
    """Counting the matches of a search would mean reading every job."""
    return str(_("matching jobs")) if selection.where else words.jobs(details.counted(selection))


def _offers(job: Run) -> list[str]:
    """The actions that can change this job."""
    failed = job.phase in (Phase.FAILED, Phase.CANCELLED)
    offers = {
        "retry": (failed and not job.superseded) or job.counts.failed or job.phase in (Phase.LATER, Phase.BACKOFF),
        "resolve": not (job.succeeded or job.busy or job.superseded),
        "revoke": job.phase not in (Phase.SUCCEEDED, Phase.CANCELLED) and not job.revoked,
        "forget": not job.busy,
    }
    return [action for action, offered in offers.items() if offered]


def _shares(flow: Flow) -> list[tuple[str, float, float]]:
    """Each ended state's start and width in the progress bar, in percent."""
    shares, start = [], 0.0
    for tag, count in zip(MEMBER_STATES[1:], flow.counts[1:], strict=False):
        width = 100 * count / max(flow.size, 1)
        shares.append((tag, min(start, 99.5), count and max(width, 0.5)))
        start += width
    return shares
