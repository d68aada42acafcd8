"""What a program is made of: shapes to send, and actions. Each prints much as a user would write it."""

from dataclasses import dataclass

MINUTE, HOUR, DAY = 60, 3600, 86400
LEASE, COUNTDOWN, EXPIRES, BRIEF_TTL = 10 * MINUTE, 5 * MINUTE, 2 * HOUR, 2.5 * HOUR


def spell(name, *parts, **options):
    given = [*map(str, parts), *(f"{key}={value}" for key, value in options.items() if value)]
    return f"{name}({', '.join(given)})"


@dataclass(frozen=True)
class Work:
    """A piece of work. Its name is its key, except that the key of a `derived` one also has what it is given.

    Its body may do one thing with an `inner` shape: "replace", "open" a batch, "add" to its batch, "send" or "call".
    """

    task: str
    name: str
    large: bool = False
    does: str = ""
    inner: object = None

    def __str__(self):
        return f"{self.task}:{self.name}"

    def describe(self):
        return f"{self}{' has a large result' * self.large}{f' does {self.does} {self.inner}' * bool(self.does)}"


@dataclass(frozen=True)
class Call:
    work: Work
    takes: bool = False  # `.s()` and not `.si()`.
    undo: str = ""  # "s" or "si".
    countdown: int = 0
    expires: int = 0

    def __str__(self):
        options = {"undo": self.undo, "countdown": self.countdown, "expires": self.expires}
        return spell(f"{self.work}.{'s' if self.takes else 'si'}", **options)


@dataclass(frozen=True)
class Flow:
    kind: str  # "chain", "group", "chord" or "batch". A chord's members are a group and its callback.
    members: tuple
    hook: str = ""  # The task of its callbacks.
    native: bool = False  # Celery's own canvas.
    countdown: int = 0
    key: str = ""

    def __str__(self):
        name = "celery." * self.native + self.kind
        return spell(name, *self.members, callbacks=self.hook, countdown=self.countdown, key=self.key)

    @property
    def in_order(self):
        return self.kind in ("chain", "chord")


def calls_in(shape):
    return [shape] if isinstance(shape, Call) else [call for member in shape.members for call in calls_in(member)]


@dataclass(frozen=True)
class Action:
    """A method of the player, and its arguments. `meanwhile` happens elsewhere, before the store's request with the
    number `at`, or without one, inside the first body that begins. With `twice`, each commit arrives twice."""

    verb: str
    args: tuple = ()
    meanwhile: tuple = ()
    at: int | None = None
    twice: bool = False

    def __str__(self):
        text = spell(self.verb, *self.args, twice=self.twice)
        where = "in the body" if self.at is None else f"at request {self.at}"
        return f"{text} [{where}: {'; '.join(map(str, self.meanwhile))}]" if self.meanwhile else text


@dataclass(frozen=True)
class Program:
    seed: int
    inline: int | None  # How many interests a run keeps in its own row, if not the default.
    small: bool  # Pages and commits hold only a few rows, so that small flows take the paths of large ones.
    works: tuple
    actions: tuple

    def __str__(self):
        text = "\n".join(f"  {action}" for action in self.actions)
        special = "".join(f"\n  where {work.describe()}" for work in self.works if work.does or work.large)
        return f"{spell('Program', self.seed, inline=self.inline, small=self.small)}:\n{text}{special}"
