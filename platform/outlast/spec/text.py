"""Reading a file that a person has written."""

from pathlib import Path

from outlast.spec.errors import Problem, SpecError


def read_text(file: Path, most_bytes: int, if_unreadable: str = "") -> str:
    """Raises SpecError. `if_unreadable` is advice for when the file cannot be opened."""
    try:
        with open(file, encoding="utf-8-sig") as opened:
            text = opened.read(most_bytes + 1)
    except OSError as error:
        raise SpecError([Problem("", f"cannot be read: {error.strerror}. {if_unreadable}".strip())]) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpecError([Problem("", "is not UTF-8 text. Save the file as UTF-8.", line)]) from None
    if len(text) > most_bytes:
        raise SpecError(
            [Problem("", f"is over the limit of {most_bytes // 1024} KiB. Is it the right file?")]
        )
    return text
