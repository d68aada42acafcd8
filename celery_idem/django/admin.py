"""The dashboard's addresses and guards. It reads the store, whichever it is; the model only lends its permissions."""

from collections.abc import Callable
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods, require_safe

from ..errors import BadArguments, IdemError, JobNotFound
from ..ops import words
from ..ops.masks import showing_data
from ..runtime.engine import Engine
from . import admin_actions, admin_pages, workflow_admin
from .models import Job

View = Callable[..., HttpResponse]


@admin.register(Job)
class JobAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    patience = 10.0  # Seconds that one request spends on acting on a filter. A search gets a third of that.

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_delete_permission = has_change_permission

    def has_act_permission(self, request: Any) -> bool:
        return bool(self.has_view_permission(request) and request.user.has_perm("celery_idem.act_on_job"))

    def has_data_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("celery_idem.view_job_data"))

    def get_urls(self) -> list[URLPattern]:
        # The admin's index and its log link to the names "changelist" and "change".
        pages: list[tuple[str, str, View]] = [
            ("", "changelist", admin_pages.overview),
            ("list/", "list", admin_pages.jobs),
            ("<path:id>/", "change", admin_pages.job),
        ]
        posts = {"act": admin_actions.act, "pause": admin_actions.pause, "steer": workflow_admin.steer}
        actions = [(f"{name}/", name, _only_on_post(view)) for name, view in posts.items()]
        return [
            path(route, self.admin_site.admin_view(method(self._guarded(view, may))), name=f"celery_idem_job_{name}")
            for routes, method, may in (
                (actions, require_http_methods(["GET", "POST"]), self.has_act_permission),
                (pages, require_safe, self.has_view_permission),
            )
            for route, name, view in routes
        ]

    def _guarded(self, view: View, may: Callable[[HttpRequest], bool]) -> View:
        def guarded(request: HttpRequest, **kwargs: str) -> HttpResponse:
            if not may(request):
                raise PermissionDenied
            try:
                with showing_data(self.has_data_permission(request)):
                    return view(self, request, Engine.of(), **kwargs)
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
        context.update(states=words.ORDER, is_nav_sidebar_enabled=False, sees_data=self.has_data_permission(request))
        return TemplateResponse(request, f"celery_idem/{name}.html", context)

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
        url = request.POST.get("next") or request.GET.get("next", "")
        return url if url.startswith("/") and url_has_allowed_host_and_scheme(url, None) else self._url("changelist")


def _only_on_post(view: View) -> View:
    """A POST whose session has ended leads to the login page, and from there back here as a GET."""

    def post(admin: JobAdmin, request: HttpRequest, engine: Engine) -> HttpResponse:
        if request.method == "POST":
            return view(admin, request, engine)
        return admin._back(request, _("Nothing was done. If you had to log in, do it again."), messages.WARNING)

    return post
