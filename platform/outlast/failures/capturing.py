"""An exception as plain data, which can leave its process without being pickled."""

import traceback
from collections.abc import Callable
from typing import TypedDict, TypeVar

from outlast.failures.errors import ApplicationError, InfrastructureError

_MESSAGE_CHARACTERS = 8_000
_TRACEBACK_CHARACTERS = 32_000
_LINKS_AT_EACH_END = 6
_LONGEST_CHAIN = 10_000

T = TypeVar("T")


class ExceptionLink(TypedDict):
    types: list[str]
    """The names of its class and of that class's bases, nearest first."""
    message: str
    errno: int | None
    raised_in: str
    """The file of its innermost frame."""
    relation: str
    """How it led to the link before it: `cause` (`raise ... from`) or `context`. Empty if outermost."""


class ExceptionRecord(ExceptionLink):
    chain: list[ExceptionLink]
    """What led to it, outermost first. The middle of a very long chain is left out."""
    traceback: str


def capture(exception: BaseException) -> ExceptionRecord:
    """Never raises, whatever the exception's own methods do."""
    outermost = _link(exception, "")
    headline = f"{outermost['types'][0]}: {outermost['message']}\n"
    text = _attempt(lambda: "".join(traceback.format_exception(exception)), headline)
    return {
        **outermost,
        "chain": _attempt(lambda: _chain(exception), []),
        "traceback": _bounded(text, _TRACEBACK_CHARACTERS),
    }


def _chain(exception: BaseException) -> list[ExceptionLink]:
    links: list[tuple[BaseException, str]] = []
    seen = {id(exception)}
    while (link := _behind(exception)) and id(link[0]) not in seen and len(links) < _LONGEST_CHAIN:
        exception = link[0]
        seen.add(id(exception))
        links.append(link)
    if len(links) > 2 * _LINKS_AT_EACH_END:
        declared = [link for link in links[_LINKS_AT_EACH_END:-_LINKS_AT_EACH_END] if _is_declared(link[0])]
        links[_LINKS_AT_EACH_END:-_LINKS_AT_EACH_END] = declared[:1]
    return [_link(*link) for link in links]


def _behind(exception: BaseException) -> tuple[BaseException, str] | None:
    if isinstance(exception, BaseExceptionGroup):
        return next(filter(_is_declared, exception.exceptions), exception.exceptions[0]), "cause"
    if exception.__cause__ is not None:
        return exception.__cause__, "cause"
    if exception.__context__ is not None and not exception.__suppress_context__:
        return exception.__context__, "context"
    return None


def _is_declared(exception: BaseException) -> bool:
    return isinstance(exception, InfrastructureError | ApplicationError)


def _link(exception: BaseException, relation: str) -> ExceptionLink:
    number = _attempt(lambda: getattr(exception, "errno", None), None)
    return {
        "types": [cls.__name__[:200] for cls in type(exception).__mro__[:-1][:40]],
        "message": _bounded(_attempt(lambda: str(exception), "<unprintable>"), _MESSAGE_CHARACTERS),
        "errno": int(number) if isinstance(number, int) and abs(number) < 2**31 else None,
        "raised_in": _bounded(_attempt(lambda: _innermost_file(exception), ""), 1000),
        "relation": relation,
    }


def _innermost_file(exception: BaseException) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(exception.__traceback__)]
    return frames[-1].f_code.co_filename if frames else ""


def _attempt(read: Callable[[], T], fallback: T) -> T:
    try:
        return read()
    except BaseException:
        return fallback


def _bounded(text: str, limit: int) -> str:
    if len(text) > limit:
        gap = f"\n[... {len(text) - limit:,} characters left out ...]\n"
        text = text[: limit // 2] + gap + text[-limit // 2 :]
    # An undecodable file name leaves surrogates, which no JSON encoder need accept.
    return text.encode(errors="backslashreplace").decode()
