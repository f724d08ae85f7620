"""The page's files, and the headers that confine it."""

from functools import cache
from pathlib import Path

from starlette.responses import Response

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # With no trusted type allowed, the browser refuses to turn any string into markup.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def page(status: int, headers: dict[str, str]) -> Response:
    return Response((_FOLDER / "index.html").read_bytes(), status, _HEADERS | headers, "text/html")


def asset(path: str) -> Response | None:
    """The file at a URL's path. Only listed names are looked up, so no path leads out of the folder."""
    file = _assets().get(path)
    return Response(file.read_bytes(), 200, _HEADERS, _TYPES[file.suffix]) if file else None


@cache
def _assets() -> dict[str, Path]:
    return {f"/static/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _TYPES}
