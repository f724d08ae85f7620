"""What every request must pass before its body is read: a token, and a limit on its size."""

import hmac
import re
import time

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from outlast.controller.core import Controller
from outlast.spec.workdir import MAX_WORKDIR_BYTES

MAX_REQUEST_BYTES = 2 * 2**20
MAX_REPORT_BYTES = 64 * 2**20
MAX_ARCHIVE_BYTES = MAX_WORKDIR_BYTES + 64 * 2**20
"""A zip of files that do not compress is larger than they are."""

_SUPERVISOR_ROUTE = re.compile(r"/internal/jobs/([^/]+)/([0-9]{1,9})/\w+")


class Gate:
    def __init__(self, app: ASGIApp, controller: Controller) -> None:
        self._app, self._controller = app, controller

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] != "lifespan" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        if supervisor := _SUPERVISOR_ROUTE.fullmatch(path):
            secret, limit = (
                self._controller.supervisor_secret(supervisor[1], int(supervisor[2])),
                MAX_REPORT_BYTES,
            )
        else:
            secret = self._controller.token
            limit = MAX_ARCHIVE_BYTES if path.startswith("/api/code/") else MAX_REQUEST_BYTES
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), secret.encode()):
            detail = "The cluster's token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        if "transfer-encoding" in headers:
            return JSONResponse({"detail": "A request must state its Content-Length."}, 411)
        if int(headers.get("content-length", 0)) > limit:
            return JSONResponse({"detail": f"The request is over the limit of {limit // 2**20} MiB."}, 413)
        self._controller.last_used = time.monotonic()
        return None
