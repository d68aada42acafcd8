"""Format 1 in Redis. Its keys, and the fence, are described in format1.lua."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .. import Part
from ..format1 import PAGE, OldRow, OldStore, Stage


class OldRedisStore(OldStore):
    """`ask` runs format1.lua with its arguments."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def stage(self) -> Stage:
        return Stage(self._ask("stage").decode())

    def pulse(self, turn: str) -> list[int]:
        return [int(float(due)) for due in self._ask("pulse", turn)]

    def fence(self) -> None:
        self._ask("fence")

    def count(self) -> int:
        return int(self._ask("count"))

    def pages(self) -> Iterator[list[OldRow]]:
        cursor = None
        while cursor != b"0":
            cursor, ids = self._ask("scan", (cursor or b"0").decode(), PAGE)
            yield from self._read([id.decode() for id in dict.fromkeys(ids)])

    def read(self, ids: Sequence[str]) -> list[OldRow]:
        return [row for page in self._read(ids) for row in page]

    def _read(self, ids: Sequence[str]) -> Iterator[list[OldRow]]:
        while ids:
            texts = self._ask("read", ids)
            ids = ids[len(texts) :]
            yield _rows(texts)

    def parts(self, owner: str, names: Sequence[str]) -> list[Part]:
        return _parts(owner, self._ask("parts", owner, names))

    def tagged(self, owner: str, tag: str, after: int) -> list[Part]:
        return _parts(owner, self._ask("tagged", owner, tag, after, PAGE))

    def finish(self) -> None:
        self._ask("finish")

    def clear(self) -> None:
        cursor = "0"
        while (cursor := self._ask("clear", cursor).decode()) != "0":
            pass


def _rows(texts: Iterable[bytes | None]) -> list[OldRow]:
    lines = (text.decode(errors="replace").split("\n", 5) for text in texts if text)
    return [
        OldRow(id, shelf, int(float(due)), token, tuple(map(int, counts.split(","))) if counts else (), data)
        for id, shelf, due, token, counts, data in lines
    ]


def _parts(owner: str, texts: Iterable[bytes]) -> list[Part]:
    lines = (text.decode(errors="replace").split("\n", 3) for text in texts)
    return [Part(owner, name, tag, int(position), data) for name, tag, position, data in lines]
