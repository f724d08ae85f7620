"""What every request must pass before its body is read: a credential, and a limit on its size.

Every credential is a bearer token. There is no cookie: a browser would send one to every other port of the
same host, and with requests that other sites make.
"""

import re
import time

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from outlast.controller.core import Controller
from outlast.controller.passes import Passes, same
from outlast.spec.workdir import MAX_WORKDIR_BYTES
from outlast.web import files

MAX_REQUEST_BYTES = 2 * 2**20
MAX_REPORT_BYTES = 64 * 2**20
MAX_ARCHIVE_BYTES = MAX_WORKDIR_BYTES + 64 * 2**20
"""A zip of files that do not compress is larger than they are."""

_SUPERVISOR_ROUTE = re.compile(r"/internal/jobs/([^/]+)/([0-9]{1,9})/\w+")
_PAGE_READS = re.compile(r"/api/(view/.+|jobs/[^/]+/updates|nodes(/[^/]+)?|schedules)")
"""All that a browser's session opens. A route added later stays closed to it."""
_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class Gate:
    def __init__(self, app: ASGIApp, controller: Controller) -> None:
        self._app, self._controller = app, controller
        self._passes = Passes(controller.token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = None
        if scope["type"] != "lifespan":
            scope.setdefault("state", {})["passes"] = self._passes
            answer = self._answer(scope.get("method", ""), scope["path"], Headers(scope=scope))
        await (answer or self._app)(scope, receive, send)

    def _answer(self, method: str, path: str, headers: Headers) -> Response | None:
        """None for a request that may go on."""
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_admitted = scheme.lower() == "bearer" and self._admits(given.strip(), method, path)
        # The page's own files hold nothing about the cluster, and a browser needs them to sign in.
        if method == "GET" and path == "/":
            return files.page(200, {}) if is_admitted else files.page(401, _CHALLENGE)
        if method == "GET" and (asset := files.asset(path)):
            return asset
        if not is_admitted:
            detail = "The cluster's token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
            return JSONResponse({"detail": detail}, 401, _CHALLENGE)
        if "transfer-encoding" in headers:
            return JSONResponse({"detail": "A request must state its Content-Length."}, 411)
        if int(headers.get("content-length", 0)) > (limit := _size_limit(path)):
            return JSONResponse({"detail": f"The request is over the limit of {limit // 2**20} MiB."}, 413)
        if path != "/metrics":  # Being scraped must not keep an idle cluster running.
            self._controller.last_used = time.monotonic()
        return None

    def _admits(self, given: str, method: str, path: str) -> bool:
        if supervisor := _SUPERVISOR_ROUTE.fullmatch(path):
            return same(given, self._controller.supervisor_secret(supervisor[1], int(supervisor[2])))
        if same(given, self._controller.token):
            return True
        if (method, path) == ("POST", "/api/sessions"):
            return self._passes.redeem(given, time.time())
        if (method, path) == ("GET", "/metrics"):
            return same(given, self._passes.metrics_token)
        is_read = method == "GET" and _PAGE_READS.fullmatch(path) is not None
        return is_read and self._passes.is_session(given, time.time())


def _size_limit(path: str) -> int:
    if _SUPERVISOR_ROUTE.fullmatch(path):
        return MAX_REPORT_BYTES
    return MAX_ARCHIVE_BYTES if path.startswith("/api/code/") else MAX_REQUEST_BYTES
