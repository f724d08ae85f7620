"""`python bare_serve.py RAY_ADDRESS PORT`: the same models on Ray Serve alone, behind its own proxy.

Serve is given its best: no access log, no token, and async methods, which need no thread.
"""

import sys

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

QUIET = {"log_level": "WARNING", "enable_access_log": False}


@serve.deployment(max_ongoing_requests=64, ray_actor_options={"num_cpus": 0.1}, logging_config=QUIET)
class Bare:
    def __init__(self, is_batched: bool) -> None:
        from outlast.inference.serving.replica import listen_only_where_ray_does

        listen_only_where_ray_does()
        self._is_batched = is_batched

    @serve.batch(max_batch_size=16, batch_wait_timeout_s=0)
    async def batch(self, requests: list) -> list:
        return requests

    async def __call__(self, request: Request) -> Response:
        if request.headers["content-type"] != "application/json":
            return Response(await request.body())
        body = await request.json()
        return JSONResponse(await self.batch(body) if self._is_batched else body)


ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
options = {"host": "127.0.0.1", "port": int(sys.argv[2])}
serve.start(proxy_location="HeadOnly", http_options=options, logging_config=QUIET)
serve.run_many(
    [
        serve.RunTarget(Bare.bind(name == "batch"), name=name, route_prefix=f"/{name}")
        for name in ("plain", "batch")
    ]
)
