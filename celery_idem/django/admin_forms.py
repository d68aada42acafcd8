"""The dashboard's filter, as it comes in an address or a form."""

from dataclasses import replace
from typing import Any

from django import forms
from django.utils.translation import gettext_lazy as _

from ..api.queries import TOP, Cursor, Selection, find_jobs
from ..errors import BadArguments
from ..ops import words
from ..ops.overview import Overview
from ..ops.search import searched

SINCE = {"": _("Any time"), "900": _("Last 15 minutes"), "3600": _("Last hour"), "86400": _("Last 24 hours")}
KINDS = {"": _("Tasks and flows"), "tasks": _("Only tasks"), "flows": _("Only flows")}


class Filter(forms.Form):
    task = forms.CharField(required=False)
    state = forms.ChoiceField(required=False, choices=[("", _("Any state")), *((s, s.title()) for s in words.ORDER)])
    queue = forms.CharField(required=False)
    error = forms.CharField(required=False)
    since = forms.ChoiceField(required=False, choices=SINCE)
    kind = forms.ChoiceField(required=False, choices=KINDS)
    search = forms.CharField(required=False, max_length=500)
    before = forms.RegexField(r"^[0-9]{1,16}-[0-9a-f-]{32,36}$", required=False)
    found = forms.RegexField(r"^[0-9a-f,-]{32,2000}$", required=False)  # What a long search has found so far.

    def terms(self) -> dict[str, str]:
        """What was asked for, without the place in the list."""
        if not self.is_valid():
            raise BadArguments(" ".join(f"{name}: {errors[0]}" for name, errors in self.errors.items()))
        return {name: value for name, value in self.cleaned_data.items() if value and name not in ("before", "found")}

    def selection(self) -> Selection:
        terms: dict[str, Any] = self.terms()
        search, since, kind = terms.pop("search", ""), terms.pop("since", None), terms.pop("kind", "")
        time, _, id = self.cleaned_data["before"].partition("-")
        selection = searched(find_jobs(**terms, since=since and int(since)), search)
        if kind:
            flows = Overview(selection.engine).flows
            selection = replace(selection, task_test=lambda task: (task in flows) == (kind == "flows"))
        return replace(selection, before=min((int(time), id), TOP)) if id else selection


def spelled(place: Cursor) -> str:
    """A place in a list, as the field `before` takes it."""
    return f"{place[0]}-{place[1]}"
