"""The dashboard's pages for what only a workflow has: publishing the event that it waits for, and rewinding it."""

from typing import TYPE_CHECKING, Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from ..api.lookup import get_job
from ..errors import BadArguments, FlowError
from ..model.runs import Run
from ..model.workflows import MOST_CALLS
from ..ops import workflows
from ..runtime.engine import Engine

if TYPE_CHECKING:
    from .admin import JobAdmin


def context(request: HttpRequest, engine: Engine, record: Run) -> dict[str, Any]:
    """For the page of a job."""
    try:
        before = forms.IntegerField(min_value=1, max_value=MOST_CALLS, required=False).clean(request.GET.get("calls"))
    except forms.ValidationError as error:
        raise BadArguments(*error.messages) from None
    return {"story": workflows.story(engine, record, before)}


def steer(admin: "JobAdmin", request: HttpRequest, engine: Engine) -> HttpResponse:
    """Asks first, on a page of its own: the job's page refreshes itself, and would lose what has been typed."""
    job, form = get_job(request.POST.get("id", ""), engine.app), request.POST
    if not (story := workflows.story(engine, job.snapshot)):
        raise BadArguments(f"Job {job.id} is not a workflow")
    if "confirmed" not in form:
        shown = {"id": job.id, "story": story, "rewind": "rewind" in form, "back": admin._next(request)}
        return admin._page(request, "workflow_confirm", _("Are you sure?"), **shown)
    if "rewind" in form:
        try:
            changed = story.needs_rewind and job.retry(rewind=form["rewind"] == "yes")
        except FlowError as error:
            raise BadArguments(str(error)) from None
        done = f"{'Rewound' if form['rewind'] == 'yes' else 'Retried'} job {job.id}." if changed else ""
    else:
        done = workflows.publish(engine, job.id, form.get("arguments", ""), form.get("call", ""))
    if done:
        admin._log(request, done, job.id)
    return admin._back(request, done or _("There is nothing to rewind."))
