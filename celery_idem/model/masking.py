"""Finds the secrets in a call by their names, and masks them in text that people will read."""

import html
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from typing import Any
from urllib.parse import quote, quote_plus

from msgspec.structs import replace

from . import codec
from .specs import Failure

MASK = "********"
DEEPEST = 20
SHORTEST = 3  # A shorter secret is not looked for in other text, where it would match by chance.
CONTAINERS = (dict, list, tuple, set, frozenset)
_SECRET = re.compile(
    r"passw|passphrase|passcode|secret|token|credential|cookie|signature|authoriz|(api|access|private)_?key|keys?$"
    r"|card_?(num|no|code)|(credit|debit)_?card|security_?code|session_?id|cvv|cvc"
    r"|(^|_)(key|pass|pwd|auth|pin|otp|ssn|iban|jwt|dsn)(s?$|_)"
)
_IN_TEXT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)(?:=|\\?["']: ?)(?=(?P<value>"[^"\n]{0,999}"|'[^'\n]{0,999}'|[^\s&,;)}]{1,999}))"""
    r"|(?:://[^\s/:@]*:(?=[^\s/@]+@)|\bBearer )(?=(?P<bare>[^\s@'\"]+))"
)


@lru_cache(4096)
def looks_secret(name: object) -> bool:
    return isinstance(name, str) and bool(_SECRET.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()))


def is_id(name: object) -> bool:
    return isinstance(name, str) and (name in ("id", "pk") or name.endswith("_id")) and not looks_secret(name)


def is_pair(value: Any) -> bool:
    """A name and its value, such as a header."""
    return isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], str)


def _spellings(secret: str) -> set[str]:
    """The ways in which an error may repeat it: as in Python, JSON, HTML or an address."""
    data = secret.encode(errors="replace")
    quoted = {quote(data), quote(data, safe=""), quote_plus(data), quote(data, safe="!#$%&'()*+,/:;=?@[]~")}
    quoted |= {re.sub(r"%\w\w", lambda code: code[0].lower(), text) for text in quoted}
    return {secret, repr(secret)[1:-1], repr(data)[2:-1], json.dumps(secret)[1:-1], html.escape(secret), *quoted}


def _without_start(text: str, secrets: Iterable[str]) -> str:
    """Mask the first part of a secret, if the text ends with one."""
    sizes = (
        n for secret in secrets for n in range(SHORTEST, min(len(secret), len(text)) + 1) if text.endswith(secret[:n])
    )
    return text[:-size] + MASK if (size := max(sizes, default=0)) else text


class Secrets:
    """The secret values of some calls, which their errors and results tend to repeat."""

    def __init__(self) -> None:
        self.values: set[str] = set()

    def add_call(
        self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], headers: str, secret_first: bool
    ) -> None:
        if secret_first:
            self.add(args[0], spare_ids=True)
        self._search(zip_longest(names[: len(args)], args))
        self._search(kwargs.items())
        if headers:
            self._search((named := codec.loads(headers)).items())
            for header, covered in (("argsrepr", args), ("kwargsrepr", kwargs)):
                if named.get(header) is not None:  # The sender has said what may be shown instead.
                    (withheld := Secrets()).add(covered)
                    self.values.update(value for value in withheld.values if value not in str(named[header]))

    def add_stored(self, names: Sequence[str], args: str, headers: str = "", given: str = "") -> bool:
        """As `add_call`, from stored text. False if that is not JSON."""
        with suppress(Exception):
            positional, kwargs = codec.loads(args) if args else ([], {})
            positional = [codec.loads(given), *positional] if given else positional
            self.add_call(names, positional, kwargs, headers, codec.SECRET in (given or args))
            return True
        return False

    def _search(self, pairs: Iterable[tuple[Any, Any]], depth: int = 0) -> None:
        for name, value in pairs:
            if name and looks_secret(name):
                self.add(value)
            elif depth < DEEPEST and isinstance(value, CONTAINERS):
                if isinstance(value, dict):
                    self._search(value.items(), depth + 1)
                elif is_pair(value):
                    self._search([tuple(value)], depth + 1)
                else:
                    self._search([(None, item) for item in value if isinstance(item, CONTAINERS)], depth + 1)

    def add(self, value: Any, spare_ids: bool = False, depth: int = 0) -> None:
        """Count all that is in a value as secret."""
        if isinstance(value, CONTAINERS):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                if depth < DEEPEST and not (spare_ids and is_id(name)):
                    self.add(item, spare_ids, depth + 1)
        elif not isinstance(value, bool | None):
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            if len(text) >= SHORTEST and len(self.values) < 1000:
                self.values.add(text)

    def _without_values(self, text: str) -> str:
        spellings = sorted({each for value in self.values for each in _spellings(value)}, key=len, reverse=True)
        for secret in spellings:
            if len(secret) > SHORTEST:
                text = text.replace(secret, MASK)
            else:  # A card's code 123 is not the one in order 41234.
                text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
        head, cut, tail = text.partition(codec.CUT)
        if cut:  # A long error is stored without its middle, which may have been that of a secret.
            tail = _without_start(tail[::-1], (secret[::-1] for secret in spellings))[::-1]
            text = _without_start(head, spellings) + cut + tail
        return text

    def mask(self, text: str, limit: int = 10_000) -> str:
        """The text without these values, and without those that have a secret's name in front of them."""
        text, pieces, done = codec.printable(self._without_values(text), limit), [], 0
        for match in _IN_TEXT.finditer(text):
            if match.end() >= done and (match["bare"] or looks_secret(match["name"])):
                pieces += [text[done : match.end()], MASK]
                done = match.end() + len(match["bare"] or match["value"])
        return "".join(pieces) + text[done:]

    def failure(self, failure: Failure, error: BaseException | None = None) -> Failure:
        """As it is to be recorded. `error` may be, or come from, the error of another job, which had other secrets."""
        message, trace, link = failure.message, failure.traceback, error
        for _ in range(DEEPEST):
            if link is not None:
                if texts := vars(link).get(codec.MASKED):
                    message, trace = message.replace(*texts), trace.replace(*texts)
                link = link.__cause__ or link.__context__
        message = self.mask(message)
        unmasked = failure.unmasked or (failure.message if message != failure.message else "")
        if error is not None and unmasked:
            vars(error)[codec.MASKED] = unmasked, message
        return replace(failure, message=message, traceback=self.mask(trace), unmasked=unmasked)

    def result(self, text: str) -> str:
        """A stored result, marked if it repeats a secret. Programs need its value, so it is masked when shown."""
        if not self.values or codec.SECRET in text or text == "null":
            return text
        # Whether a pickle repeats a secret cannot be seen from its text.
        return text + codec.SECRET * (text[0] == codec.OTHER_FORMAT or self._repeated_in(text))

    def _repeated_in(self, text: str) -> bool:
        with suppress(Exception):
            text = repr(codec.loads(text))
        return self._without_values(text) != text
