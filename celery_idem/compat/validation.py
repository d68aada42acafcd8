"""Shows what the body of a task with `pydantic=True` will receive, so that its calls can be keyed by that."""

from collections.abc import Callable, Mapping
from inspect import ismethod
from types import CellType, FunctionType, MethodType
from typing import Any, Literal, get_origin

from celery.app.base import pydantic_wrapper

from ..errors import BadArguments
from ..model.keys import canonical
from ..model.wrappers import layers

Validator = Callable[..., tuple[tuple[Any, ...], dict[str, Any]]]


def validator(run: Callable[..., Any]) -> Validator | None:
    """Celery's own wrapper, round a function that returns its arguments. Only that wrapper knows the task's options."""
    for layer in layers(run):
        code = getattr(layer, "__code__", None)
        if code and any(code is constant for constant in pydantic_wrapper.__code__.co_consts):
            echo = CellType(lambda *args, **kwargs: (args[ismethod(run) :], kwargs))
            cells = list(layer.__closure__)
            cells[code.co_freevars.index("task_fun")] = echo
            function = FunctionType(code, layer.__globals__, closure=tuple(cells))
            return MethodType(function, run.__self__) if ismethod(run) else function
    return None


def plain(value: Any) -> Any:
    """A validated value as one that can be a key. Pydantic's own dump would hide secrets and excluded fields."""
    import pydantic
    from pydantic_core import to_jsonable_python

    if isinstance(value, pydantic.BaseModel):
        fields = type(value).model_fields
        return {name: plain(item) for name, item in value if not _is_default(value, name, fields.get(name))}
    if isinstance(value, Mapping):
        return {key if type(key) in (str, int) else canonical(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(canonical(plain(item)) for item in value)
    if hasattr(value, "get_secret_value"):
        return plain(value.get_secret_value())
    try:
        canonical(value)
    except BadArguments:
        return to_jsonable_python(value)
    return value


def _is_default(model: Any, name: str, field: Any) -> bool:
    """Defaults are left out, so a new optional field changes no key. A Literal may be all that tells models apart."""
    if field is None or field.is_required() or get_origin(field.annotation) is Literal:
        return False
    if field.default_factory:  # It may give the time or a new UUID, and an equal call would then be another job.
        return name not in model.model_fields_set or (
            field.default_factory in (list, dict, set) and not vars(model)[name]
        )
    return canonical(plain(vars(model)[name])) == canonical(plain(field.default))
