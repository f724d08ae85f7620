"""The job's environment variables and packages. No message here may hold a variable's value."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from outlast.spec.errors import InvalidKey

MAX_VALUE_BYTES = 100_000
"""Linux refuses to start a program with a variable over 128 KiB."""

_SET_FOR_EACH_RANK = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_USE_AGENT_STORE"),
}
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[=\s]\s*)(\S.*)")
_SHORTEST_SECRET = 8


def parse_env(given: object) -> dict[str, str]:
    if isinstance(given, list) and all(isinstance(item, str) and "=" in item for item in given):
        pairs = [item.split("=", 1) for item in given]
        given = dict(pairs)
        if len(given) < len(pairs):
            raise ValueError("sets the same variable twice. Keep one.")
    if not isinstance(given, Mapping):
        raise ValueError("must hold names and values. Write `NAME: value`, one on each line.")
    return {name: _variable_text(name, value) for name, value in given.items()}


def _variable_text(name: object, value: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII):
        # `{TOKEN=secret}` and `{TOKEN:secret}` arrive as one name.
        shown = re.split(r"[=:\s]", str(name))[0]
        raise InvalidKey(
            str(name),
            "is not a variable's name. Write `NAME: value`, with a space after the colon and only "
            "letters, digits and underscores in the name.",
            shown_as=shown,
        )
    if isinstance(value, bool):
        value = str(value).lower()
    if value is None:
        raise InvalidKey(
            name, f'has no value. Put the value in quotes, or write `{name}: ""` for an empty one.'
        )
    if not isinstance(value, str | int | float | Path):
        raise InvalidKey(name, "must be one value, not a list or a mapping. Put it in quotes.")
    text = str(value)
    if "\0" in text or len(text.encode(errors="replace")) > MAX_VALUE_BYTES:
        raise InvalidKey(
            name, f"holds a NUL or is over {MAX_VALUE_BYTES:,} bytes. Ship it as a file instead."
        )
    if reason := why_reserved(name, text):
        raise InvalidKey(name, reason)
    return text


def why_reserved(name: str, value: str) -> str | None:
    if name in _SET_FOR_EACH_RANK:
        return "is set by Outlast for each rank. Remove it; `workers` gives the number of ranks."
    if name == "OUTLAST_CHECKPOINT_PATH":
        return "is set by Outlast. Remove it and write `checkpoint: {path: ...}`."
    if name == "CUDA_VISIBLE_DEVICES" and value not in ("", "-1"):
        return "would take GPUs granted to other jobs. Remove it and write `resources: {gpu: 1}`."
    return None


def parse_requirements(given: object, folder: Path, including: tuple[Path, ...] = ()) -> list[str]:
    """A list of requirements, with each file that it names replaced by that file's lines."""
    items = [str(given)] if isinstance(given, str | Path) else given
    if not isinstance(items, list | tuple) or not all(
        isinstance(item, str) and item.strip() for item in items
    ):
        raise ValueError(
            "must be a list such as `[transformers, datasets>=3]`, or a requirements file's name."
        )
    requirements = []
    for item in map(str.strip, items):
        if include := _INCLUDE.fullmatch(item):
            requirements += _read_requirements(folder / include[1], including)
        elif re.fullmatch(r"[^-@][^@:]*\.(txt|in)", item):
            requirements += _read_requirements(folder / item, including)
        elif re.fullmatch(r"[\w.=<>~-]+(,?\s+[A-Za-z][\w.=<>~-]*)+", item):
            names = ", ".join(item.replace(",", " ").split())
            raise ValueError(f"{item!r} is several packages in one. Write `pip: [{names}]`.")
        elif re.match(r"[<>=!~]", item):
            raise ValueError(f'{item!r} names no package. Put a range in quotes, as in `"numpy>=1.26,<3"`.')
        else:
            requirements.append(item)
    return requirements


def _read_requirements(path: Path, including: tuple[Path, ...]) -> list[str]:
    path = path.resolve()
    if path in including:
        raise ValueError(f"{path} includes itself. Remove that `-r` line.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(
            f"cannot read {path}: {error.strerror}. Name a file relative to `workdir`."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in text.replace("\\\n", " ").splitlines()]
    return parse_requirements([line for line in lines if line], path.parent, (*including, path))


def hide(text: str, secrets: Iterable[str]) -> str:
    """Short values, such as `1` or `true`, would garble the text and give nothing away."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
