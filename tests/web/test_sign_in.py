"""What each credential opens, and the command that hands them out."""

import json
import os
import re
import subprocess
import sys

from outlast.controller.passes import MOST_TICKETS, SESSION_SECONDS, TICKET_SECONDS, Passes


def opened_by(served, credential):
    """Of every published route, those that do not answer 401."""
    paths = served.http.get("/api/openapi.json").json()["paths"]
    with served.http_with(credential) as http:
        return {
            f"{method.upper()} {path}"
            for path, methods in paths.items()
            for method in methods
            if http.request(method, re.sub("{.*?}", "unknown", path)).status_code != 401
        }


def test_a_session_only_reads_and_outlasts_the_controller(served):
    session = served.http.post("/api/sessions").json()
    served.restart()
    assert opened_by(served, session) == {
        "GET /api/schedules",
        "GET /api/jobs/{job}/updates",
        "GET /api/nodes",
        "GET /api/nodes/{node}",
    }


def test_a_ticket_buys_one_session_and_nothing_else(served):
    ticket = served.http.post("/api/tickets").json()
    assert opened_by(served, ticket) == {"POST /api/sessions"}
    assert opened_by(served, ticket) == set()


def test_the_metrics_token_opens_only_the_metrics(served):
    assert opened_by(served, served.client.metrics_token()) == {"GET /metrics"}


def test_without_a_credential_there_is_only_the_pages_own_code(served):
    job = served.submit(name="private")
    with served.http_with("wrong") as http:
        page = http.get("/")
        assert page.status_code == 401 and "private" not in page.text
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert http.get("/static/main.js").status_code == 200
        views = ["summary", "jobs", f"jobs/{job.id}/charts", f"jobs/{job.id}/log"]
        for path in ["/static/%2e%2e/api.py", "/static/", *(f"/api/view/{view}" for view in views)]:
            assert http.get(path).status_code == 401
    assert served.http.get("/").status_code == 200


def test_passes_expire_and_end_with_their_token():
    passes = Passes("token")
    assert passes.redeem(passes.new_ticket(0), TICKET_SECONDS - 1)
    assert not passes.redeem(passes.new_ticket(0), TICKET_SECONDS)
    oldest, *_, newest = (passes.new_ticket(0) for _ in range(MOST_TICKETS + 1))
    assert not passes.redeem(oldest, 0) and passes.redeem(newest, 0)

    session = passes.new_session(0)
    assert passes.is_session(session, SESSION_SECONDS - 1)
    assert not passes.is_session(session, SESSION_SECONDS)
    assert not Passes("another").is_session(session, 0)
    for garbled in (f"9{session}", "", ".", "é.é", passes.metrics_token):
        assert not passes.is_session(garbled, 0)


def test_the_command_opens_a_link_that_holds_no_token(served, tmp_path):
    job, opened, browser = served.submit(), tmp_path / "opened", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" >> {opened}\n')
    browser.chmod(0o700)
    remote = {"PLATFORM_ADDRESS": served.address, "PLATFORM_TOKEN": served.home.token()}
    env = os.environ | remote | {"PLATFORM_HOME": str(tmp_path / "unused"), "BROWSER": str(browser)}

    def dashboard(*arguments):
        command = [sys.executable, "-m", "outlast", "dashboard", *arguments]
        return subprocess.check_output(command, env=env, text=True)

    link = dashboard("job")
    assert link.startswith(f"{served.address}/#/jobs/{job.id}?ticket=") and served.home.token() not in link
    assert dashboard("--no-open").startswith(f"{served.address}/#/?ticket=")
    assert json.loads(dashboard("--json"))["url"].startswith(f"{served.address}/#/?ticket=")
    assert dashboard("--metrics-token").strip() == served.client.metrics_token()
    assert opened.read_text() == link
