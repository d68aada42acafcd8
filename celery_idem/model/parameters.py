"""What a task's parameters make of a call: its arguments by name, in their annotated types, and in one spelling."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

from celery.exceptions import SoftTimeLimitExceeded

from ..errors import BadArguments, ConfigError
from .keys import PER_CALL, KeyOption, as_type, canonical, checked_key
from .wrappers import shifts_arguments

_Kind = inspect.Parameter
_ANY_CALL = inspect.signature(lambda *args, **kwargs: None)
_TYPES: dict[str, type] = {"int": int, "str": str, "UUID": UUID, "Decimal": Decimal}


def _annotated_type(annotation: Any) -> type | None:
    # Annotations are read as text, since evaluating them fails for names imported under TYPE_CHECKING.
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"Annotated\[([^,\[]+),.*\]", r"\1", text)
    names = set(re.findall(r"(\w+)(?![\w.])", text)) - {"Optional", "Union", "None", "NoneType", "ForwardRef"}
    return _TYPES.get(names.pop()) if len(names) == 1 else None


def _misfit(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return ""


class Parameters:
    """A task's parameters, and what they make of a call."""

    def __init__(self, name: str, function: Callable[..., Any], key: KeyOption, typing: bool = True) -> None:
        self.name = name
        self.signature = inspect.signature(function)
        # What Celery checks a call against. A decorator or a base class may add arguments, or take some away.
        self._outer = inspect.signature(function, follow_wrapped=False) if typing else _ANY_CALL
        self._wrapped = not typing or hasattr(function, "__wrapped__")
        self.shifted = self._wrapped and shifts_arguments(function)
        declared = self.signature.parameters.values()
        self.positional = tuple(p.name for p in declared if p.kind <= _Kind.POSITIONAL_OR_KEYWORD)
        required = [p for p in declared if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        # The numbers of positional arguments that fit by themselves, which spares most calls the slow `bind`.
        self._fitting = range(len(required), len(self.positional) + 1)
        if any(p.kind is p.KEYWORD_ONLY for p in required):
            self._fitting = range(0)
        named = [p for p in declared if p.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        self._types = {p.name: _annotated_type(p.annotation) for p in named}
        rest = {p.kind: _annotated_type(p.annotation) for p in declared}
        self._args_type, self._kwargs_type = rest.get(_Kind.VAR_POSITIONAL), rest.get(_Kind.VAR_KEYWORD)
        self._converts = key is not PER_CALL and any((*self._types.values(), self._args_type, self._kwargs_type))
        self._defaults = {p.name: self._typed(p.name, p.default) for p in named if p.default is not p.empty}
        self._spelled_defaults: dict[str, str] = {}
        for parameter, default in self._defaults.items():
            with suppress(BadArguments):  # A sentinel can never be passed, so it never needs leaving out.
                self._spelled_defaults[parameter] = canonical(default)
        self.key = (key,) if isinstance(key, str) else key
        if isinstance(self.key, list | tuple) and self.key:
            for parameter in self.key:
                self.require(parameter, "key")
        elif not (key is None or key is PER_CALL or callable(key)):
            raise ConfigError(f"{name}: key must be parameter names, a function or PER_CALL, not {key!r}")

    def require(self, parameter: str, option: str) -> None:
        declared = self.signature.parameters
        if parameter not in declared and all(p.kind != p.VAR_KEYWORD for p in declared.values()):
            raise ConfigError(f"{self.name}: {option} names {parameter!r}, which is not one of its parameters")

    def _typed(self, parameter: str, value: Any) -> Any:
        return as_type(value, self._types.get(parameter, self._kwargs_type))

    def _misfit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        return _misfit(self.signature, args, kwargs) if kwargs or len(args) not in self._fitting else ""

    def _is_opaque(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """The call fits only what is around the function, so its positional arguments have no known names."""
        if self.shifted and args:
            return not _misfit(self._outer, args, kwargs)
        if not self._wrapped or (args and isinstance(self.key, list | tuple)):
            return False
        return bool(self._misfit(args, kwargs)) and not _misfit(self._outer, args, kwargs)

    def typed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        if not self._converts or (self._is_opaque(args, kwargs) and (args or not self.shifted)):
            return list(args), dict(kwargs)
        head = map(self._typed, self.positional, args)
        rest = (as_type(value, self._args_type) for value in args[len(self.positional) :])
        return [*head, *rest], {k: self._typed(k, v) for k, v in kwargs.items()}

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that were passed, by parameter name, with any extra positional ones under "*"."""
        if self._is_opaque(args, kwargs):
            return {**kwargs, "*": args}
        if misfit := self._misfit(args, kwargs):
            hint = ". If a decorator changes its arguments, pass them by keyword." if self._wrapped and args else ""
            raise BadArguments(f"{self.name}{self.signature} cannot take this call: {misfit}{hint}")
        named = dict(zip(self.positional, args, strict=False), **kwargs)
        if extra := args[len(self.positional) :]:
            named["*"] = extra
        return named

    def require_names(self, args: Sequence[Any]) -> None:
        """For a key that is made of parameters."""
        if self.shifted and args:
            raise BadArguments(
                f"A decorator of {self.name} adds a positional argument, so the others cannot be told apart. "
                "Pass them by keyword, or give its wrapper a __signature__ without that parameter."
            )

    def value(self, named: Mapping[str, Any], parameter: str) -> Any:
        return self._typed(parameter, named[parameter]) if parameter in named else self._defaults.get(parameter)

    def spelled(self, named: Mapping[str, Any]) -> str:
        """The arguments in one spelling. Defaults are left out, so a new optional parameter changes nothing."""
        if defaults := self._spelled_defaults:
            named = {k: v for k, v in named.items() if k not in defaults or canonical(v) != defaults[k]}
        return canonical(named)

    def _call(self, function: Callable[..., Any], what: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Give a function of the user's the call's arguments, with their defaults."""
        if not self._is_opaque(args, kwargs):
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        try:
            return function(*args, **kwargs)
        except (BadArguments, SoftTimeLimitExceeded):
            raise
        except Exception as error:
            given = ", ".join([*self.positional[: len(args)], *(f"{name}=..." for name in kwargs)])
            raise BadArguments(
                f"The {what} function of {self.name} raised {error!r}. It has to take the task's arguments: ({given})."
            ) from error

    def per(self, per: str | Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """A call's value of a limit's `per`, in one spelling."""
        if callable(per):
            return canonical(self._call(per, "Limit.per", args, kwargs))
        return canonical(self.value(self.by_name(args, kwargs), per))

    def own_key(
        self,
        named: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        plain: Callable[[Any], Any] | None,
    ) -> str:
        """The key of a task that sets `key` to names or a function. `plain` simplifies what a function returns."""
        if callable(self.key):
            key = self._call(self.key, "key", args, kwargs)
            return checked_key(plain(key) if plain else key, self.name)
        assert isinstance(self.key, Sequence)
        values = [self.value(named, parameter) for parameter in self.key]
        return checked_key(values[0] if len(values) == 1 else values, self.name)

    def amended(
        self, old: tuple[Any, Any], args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """A call with new `args`, new `kwargs` or both. A new value wins, however the old one was spelled."""
        if args is not None:
            taken = self.positional[: len(args)]
            return args, {k: v for k, v in old[1].items() if k not in taken} if kwargs is None else kwargs
        rest = dict(old[1] if kwargs is None else kwargs)
        head = [rest.pop(name, value) for name, value in zip(self.positional, old[0], strict=False)]
        return [*head, *old[0][len(head) :]], rest

    def rebound(
        self, names: Sequence[str], args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A stored call for today's parameters: `names` are those its positional arguments had when sent."""
        if tuple(names) != self.positional[: len(args)]:
            if len(args) > len(names):
                raise BadArguments(f"{self.name} has changed its parameters since this job was sent")
            args, kwargs = [], dict(zip(names, args, strict=True), **kwargs)
        self.by_name(args, kwargs)
        return args, kwargs
