"""Imports point one way."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from .support.site import ROOT

# A module belongs to the layer that names it or its package. The last has the documented import paths that only
# gather names from the others.
LAYERS = ["errors signals", "model", "conf", "stores", "machine", "compat", "runtime", "api", "bridge", "ops"]
LAYERS += ["django", "testing", "harness prometheus"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "celery_idem").rglob("*.py")
}


def layer(module):
    name = module.removeprefix("celery_idem.") + "."
    named = (number for number, names in enumerate(LAYERS) if any(name.startswith(f"{n}.") for n in names.split()))
    return next(named, len(LAYERS))


def imports(module):
    """What a module imports when it runs, also inside its functions."""
    path = FILES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    source = re.sub(r"^if TYPE_CHECKING:$", "if False:", path.read_text(), flags=re.MULTILINE)
    nodes = [ast.parse(source)]
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in FILES else base for alias in node.names)
        elif not (isinstance(node, ast.If) and isinstance(node.test, ast.Constant)):
            nodes += ast.iter_child_nodes(node)


OWN = {module: set(imports(module)) & FILES.keys() for module in FILES}


def test_no_module_imports_a_later_layer():
    assert [(module, other) for module in OWN for other in OWN[module] if layer(other) > layer(module)] == []


def test_every_module_has_a_layer():
    assert [module for module in FILES if layer(module) == len(LAYERS)] == ["celery_idem"]


def test_only_the_way_to_the_django_app_is_imported_by_name():
    """Those imports would slip past the test of the layers."""
    assert {module for module, path in FILES.items() if "import_module(" in path.read_text()} == {
        "celery_idem",
        "celery_idem.django.migrations.0001_squashed_0002_runs",  # A module whose name starts with a digit.
        "celery_idem.runtime.engine",
    }


def test_there_is_no_cycle():
    assert len(list(TopologicalSorter(OWN).static_order())) == len(FILES)


@pytest.mark.parametrize(("library", "home"), [("django", "celery_idem.django"), ("redis", "celery_idem.stores.redis")])
def test_one_package_imports_each_optional_library(library, home):
    users = {module for module in FILES if any(name.split(".")[0] == library for name in imports(module))}
    assert users
    assert {module for module in users if not module.startswith(home)} == set()


def test_one_package_imports_what_celery_keeps_private():
    private = re.compile(r"^\s*from celery(\.(_|worker|app\.trace|fixups)|\S* import .*\b(_\w+|trace|worker)\b)", re.M)
    users = {module for module, path in FILES.items() if private.search(path.read_text())}
    assert {module.rpartition(".")[0] for module in users} == {"celery_idem.compat"}
