"""Durations and sizes as people type them."""

import math
import re
from datetime import timedelta
from functools import cache

from pydantic import ByteSize, TypeAdapter

_UNIT_SECONDS = {
    name: seconds
    for names, seconds in [
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    ]
    for name in names.split()
}
_TERM = re.compile(r"(\d++(?:\.\d*+)?+|\.\d++)\s*+([a-z]++)\s*+")
_SMALLEST_MEMORY = 10**6


def parse_duration(value: object) -> float:
    """Seconds in `90`, `5s`, `1h30m` or `2 minutes`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    text = str(value).strip().lower()
    terms = _TERM.findall(text) if re.fullmatch(f"(?:{_TERM.pattern})++", text) else []
    try:
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in terms) if terms else float(text)
    except (KeyError, ValueError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{value!r} is not a duration. Write one like `30s`, `10m` or `1h30m`.")
    return float(seconds)


def parse_size(value: object) -> int:
    """Bytes in `16GB`, `16 GiB` or Kubernetes' `16Gi`."""
    text = str(value).strip()
    spelled_out = text + "B" if text.lower().endswith("i") else text
    if not re.fullmatch(r"\d{1,18}(\.\d+)?\s*([kmgt]i?b?|b)?", text, re.IGNORECASE):
        raise ValueError(f"{value!r} is not a size. Write one like `512MB` or `16GiB`.")
    size = int(_sizes().validate_python(spelled_out))
    if size < _SMALLEST_MEMORY:
        raise ValueError(f"{value!r} is only {size} bytes. Give the unit, as in `512MB` or `16GiB`.")
    return size


@cache
def _sizes() -> TypeAdapter[ByteSize]:
    return TypeAdapter(ByteSize)


def format_size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")
