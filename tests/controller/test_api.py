"""Who may call the API, and what it refuses."""

import hashlib
import re

import httpx
import pytest

from outlast.client import Client, Unauthorized
from outlast.controller.gate import MAX_REQUEST_BYTES

DIGEST = hashlib.sha256(b"code").hexdigest()


def submission(**spec):
    return {"spec": {"name": "x", "run": "true"} | spec, "code": DIGEST, "request_id": "same"}


def test_every_route_needs_the_token(served):
    job = served.submit()
    routes = [
        (method, re.sub("{.*?}", job.id, path))
        for path, methods in served.http.get("/api/openapi.json").json()["paths"].items()
        for method in methods
    ]
    assert {("get", "/api/jobs"), ("get", "/api/nodes")} < set(routes)
    routes += [("get", "/api/openapi.json"), ("get", "/"), ("get", f"/internal/jobs/{job.id}/1/assignment")]
    with httpx.Client(base_url=served.address, trust_env=False, verify=False) as http:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
            assert {http.request(*route, headers=headers).status_code for route in routes} == {401}
    assert job.status().state == "STARTING"
    with pytest.raises(Unauthorized, match="PLATFORM_TOKEN"):
        Client(served.address, "wrong").jobs()


def test_a_supervisors_secret_opens_only_its_own_routes(served):
    mine, other = served.submit(), served.submit()
    with served.http_with(served.supervisor(mine.id).secret) as http:
        for path in ("/api/jobs", f"/internal/jobs/{other.id}/1/code", f"/internal/jobs/{mine.id}/2/code"):
            assert http.get(path).status_code == 401


def test_a_repeated_request_makes_one_job_even_across_a_restart(served):
    served.http.put(f"/api/code/{DIGEST}", content=b"code").raise_for_status()
    first = served.http.post("/api/jobs", json=submission()).json()
    served.restart()
    assert served.http.post("/api/jobs", json=submission()).json()["id"] == first["id"]
    assert len(served.client.jobs()) == len(served.launched) == 1


def test_bad_requests_change_nothing_and_echo_no_secret(served):
    assert served.http.put(f"/api/code/{DIGEST}", content=b"other code").status_code == 422
    assert "No archive" in served.http.post("/api/jobs", json=submission()).text

    refused = served.http.post("/api/jobs", json=submission(name="../up", env={"KEY": "hunter2"}))
    assert refused.status_code == 422
    assert "name" in refused.text and "hunter2" not in refused.text
    assert served.http.post("/api/jobs", content=b"{").status_code == 422
    assert served.client.jobs() == []
    assert not any((served.home.state / "code").iterdir())


def test_requests_are_limited_in_size(served):
    assert served.http.post("/api/jobs", content=b" " * (MAX_REQUEST_BYTES + 1)).status_code == 413
    assert served.http.post("/api/jobs", content=iter([b"{}"])).status_code == 411
