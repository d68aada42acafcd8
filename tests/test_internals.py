"""A new release of Celery can only break the library's use of private names in one place."""

import re

from .site import ROOT

PRIVATE = re.compile(
    r"^\s*from celery(\.(_|worker|app\.trace|fixups)|\S* import .*\b(_\w+|trace|worker)\b)", re.MULTILINE
)


def test_one_module_imports_what_celery_keeps_private():
    users = [path.name for path in (ROOT / "celery_idem").rglob("*.py") if PRIVATE.search(path.read_text())]
    assert users == ["internals.py"]
