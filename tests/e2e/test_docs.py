"""The docs' examples run, and the reference leaves nothing out."""

import re
import sys
from collections import defaultdict
from dataclasses import fields
from types import ModuleType

import pytest
from celery import _state

import celery_idem
from celery_idem.api import events
from celery_idem.conf import TASK_OPTIONS, Settings

from ..support.site import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    blocks = re.findall(r"(<!-- not run -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for skipped, code in blocks if not skipped]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_a_pages_examples_run_from_top_to_bottom(page, local, monkeypatch):
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))  # Its tasks go with it.
    monkeypatch.setattr(events, "_subscribers", defaultdict(list))
    module = ModuleType(f"page_{page.stem}")
    module.idem = local
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for number, code in enumerate(examples(page), 1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), vars(module))
        for name in re.findall(r"^def (test_\w+)\(idem\)", code, re.MULTILINE):
            getattr(module, name)(local)


def test_the_reference_has_every_public_name_and_setting():
    api, settings = ((ROOT / "docs/reference" / name).read_text() for name in ("api.md", "settings.md"))
    assert [name for name in celery_idem.__all__ if f"`{name}`" not in api] == []
    names = [*(field.name for field in fields(Settings)), *TASK_OPTIONS]
    assert [name for name in names if f"`{name}`" not in settings] == []


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "example_project/README.md"])
def test_links_outside_the_manual_lead_somewhere(name):
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / name).read_text())
    assert links
    assert [link for link in links if not ((ROOT / name).parent / link).exists()] == []


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/]+\.\w+)`", (ROOT / "docs/explanation/architecture.md").read_text())
    assert names
    assert [name for name in names if not ((ROOT / name).exists() or (ROOT / "celery_idem" / name).exists())] == []
