"""The page in headless Chromium, on a real controller whose supervisors the test plays."""

import re
import time

from playwright.sync_api import expect

from outlast.contract import LogLines, StepRecord
from outlast.controller.messages import NodeState
from outlast.records import Event, Failure
from outlast.spec import JobSpec
from outlast.web import api

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def steps(losses, world_size=2):
    return [
        StepRecord(time=time.time(), step=step, loss=loss, step_seconds=0.25, world_size=world_size)
        for step, loss in losses.items()
    ]


def failure(**fields):
    known = {"class": "infrastructure", "kind": "gpu_ecc", "rank": 1, "node": "b", "message": "Xid 48"}
    return Failure(**known | fields)


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def tip_at(page, chart, share):
    plot = page.get_by_role("img", name=chart)
    plot.hover(position={"x": min(share, 0.99) * plot.bounding_box()["width"], "y": 20})
    return plot.locator(".tip")


def test_a_link_signs_in_once_and_leaves_no_token_behind(served, page):
    served.submit(name="private")
    link, urls = served.client.dashboard_link(), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(link)
    expect(card(page, "Running")).to_contain_text("private")
    page.reload()
    expect(card(page, "Running")).to_contain_text("private")
    assert "ticket" not in str([page.url, *urls]) and page.context.cookies() == []

    page.get_by_role("button", name="Sign out").click()
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("has been used")
    expect(page.locator("body")).not_to_contain_text("private")

    for typed in ("wrong é", f" {served.home.token()} "):
        page.get_by_label("Token").fill(typed)
        page.get_by_role("button", name="Sign in").click()
        expect(page.locator("body")).to_contain_text("not this cluster's" if "wrong" in typed else "private")
    assert served.home.token() not in str([page.url, urls, page.context.storage_state()])


def test_a_job_is_followed_through_a_failure_and_a_restart_of_the_controller(served, page):
    served.core.status.ray_dashboard = "http://127.0.0.1:8265"
    job = served.submit(workers={"min": 1, "max": 2})
    supervisor = served.supervisor(job.id)
    supervisor.report(
        state="RUNNING", world_size=2, step=3, total_steps=9, steps=steps({1: 4, 2: None, 3: 9})
    )
    page.goto(served.client.dashboard_link("job"))
    expect(tip_at(page, "Loss by step", 1)).to_have_text("Step 3Loss 9")
    expect(tip_at(page, "Loss by step", 0.5)).to_contain_text("NaN or infinite in 1 step")
    ray_link = page.get_by_role("link", name="This job in Ray")
    expect(ray_link).to_have_attribute("href", f"http://127.0.0.1:8265/#/jobs/{job.id}-1")

    served.stop()
    expect(page.get_by_role("status")).to_have_text("Reconnecting")
    served.start()
    supervisor.report(
        world_size=1,
        step=5,
        restarts=1,
        steps=steps({3: 2, 4: 1.5, 5: 1}, world_size=1),
        rank_step_seconds=[0.125],
        time_spent={"productive": 9, "recovering": 1},
        events=[
            Event(time=time.time(), type="failure", message="", failure=failure(advice="Reset the GPU."))
        ],
    )
    expect(card(page, "Timeline")).to_contain_text(
        re.compile("infrastructure.*gpu ecc.*rank 1.*Reset the GPU")
    )
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(card(page, "Loss")).to_contain_text("rolled back from step 3 to 2")
    expect(tip_at(page, "Loss by step", 0.5)).to_have_text("Step 3Loss 2")
    expect(tip_at(page, "World size over time", 1)).to_contain_text("1 worker")
    expect(card(page, "World size").locator(".rule.failure")).to_have_count(1)
    expect(card(page, "Where the time went")).to_contain_text("recovering1 s10.0%")
    expect(card(page, "Step time by rank")).to_contain_text("rank 0 125 ms")


def test_users_text_stays_text_and_fits_a_narrow_window(served, page):
    text = MARKUP + "x" * 300
    job = served.submit(name="n" * 63, env={"KEY": "hunter2hunter2"})
    verdict = failure(message=text, traceback=text, advice=f"`{text}`")
    served.supervisor(job.id).report(
        state="FAILED",
        failure=verdict,
        metrics={text: 1},
        steps=steps({1: 0.0, 2: -1.7e308, 3: 1.7e308, 4: 5e-324}),
        rank_step_seconds=[0.1] * 2000,
        logs=[LogLines(rank=0, lines=[f"\x1b[31m{text}"])],
        events=[Event(time=time.time(), type="failure", message=text, failure=verdict)],
    )
    served.nodes["a"].standing = (NodeState.CORDONED, text, False)
    page.set_viewport_size({"width": 360, "height": 700})
    answers = []
    page.on("requestfinished", lambda request: answers.append(request.response()))
    page.goto(served.client.dashboard_link())
    for view, title in {"": "Finished", "fleet": "Nodes", f"jobs/{job.id}": "Output"}.items():
        page.evaluate("view => location.hash = `#/${view}`", view)
        expect(card(page, title)).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(card(page, "Output")).to_contain_text(f"[0] {text}")
    page.get_by_role("button", name="Log", exact=True).click()
    expect(page.get_by_role("button", name="Log", exact=True, pressed=True)).to_be_visible()
    assert not re.search("NaN|Infinity|undefined", page.locator("main").inner_html())
    assert not any("hunter2" in answer.text() for answer in list(answers))


def test_the_queue_says_why_and_long_lists_are_paged_and_searched(served, page, monkeypatch):
    monkeypatch.setattr(api, "JOBS_PER_PAGE", 2)
    for name in ("old", "middle", "new"):
        served.supervisor(served.submit(name=name).id).report(state="SUCCEEDED")
    resting = served.supervisor(served.submit(name="resting").id)
    resting.report(state="WAITING_TO_RETRY", reason="Backing off.", next_attempt_at=time.time() + 3 * 3600)
    huge = served.submit(name="huge", workers=9)
    page.goto(served.client.dashboard_link())
    expect(card(page, "Waiting")).to_contain_text(huge.status().reason.replace("`", ""))
    expect(card(page, "Waiting")).to_contain_text(re.compile("Next attempt in (3 h|2 h 5)"))
    names = card(page, "Finished").locator("strong")
    expect(names).to_have_text(["new", "middle"])
    card(page, "Finished").get_by_role("button", name="Next").click()
    expect(names).to_have_text(["old"])

    page.get_by_role("searchbox").press_sequentially("MIDD", delay=20)
    expect(page.locator("main strong")).to_have_text(["middle"])
    page.get_by_role("link", name="middle").click()
    expect(card(page, "Step time by rank")).to_contain_text("No steps were reported")
    page.goto(f"{served.address}/#/jobs/absent")
    expect(page.locator("main")).to_contain_text("No job has the id or name 'absent'")


def test_the_log_follows_its_end_and_pages_back_without_a_gap(served, page):
    supervisor = served.supervisor(served.submit().id)
    supervisor.report(logs=[LogLines(rank=0, lines=[f"line {number}" for number in range(20_000)])])
    page.goto(served.client.dashboard_link("job"))
    log = page.locator(".log")  # Finding by role is slow among thousands of lines.
    expect(log.get_by_text("line 19999")).to_be_visible()
    supervisor.report(logs=[LogLines(rank=1, lines=["line 20000", "y" * 100_000])])
    expect(log).to_contain_text("[96000 more characters")
    supervisor.report(logs=[LogLines(rank=1, lines=["line 20001"])])
    expect(log).to_contain_text("line 20001")

    def numbers():
        return [int(number) for number in re.findall(r"line (\d+)", log.locator(".lines").text_content())]

    for _ in range(3):
        first = numbers()[0]
        log.locator(".lines button").click()
        expect(log).to_contain_text(f"line {first - 1}")
    shown = numbers()
    assert shown == list(range(shown[0], shown[-1] + 1)) and len(shown) < 6000

    log.locator("header button").click()
    log.locator("input").fill("[1] LINE 20001")
    expect(log.locator(".lines [data-start] > div")).to_have_text(["[1] line 20001"])


def test_the_fleet_puts_trouble_first_and_a_node_shows_its_history(served, page):
    served.act(lambda: served.core.warden.meet(served.nodes["c"], "machine"))
    page.goto(served.client.dashboard_link())
    page.get_by_role("link", name="Fleet").click()
    expect(card(page, "3 nodes").locator(".squares a")).to_have_count(3)
    served.client.node("c").cordon("Loose cable.")
    first = card(page, "Nodes").locator("tbody tr").first
    expect(first).to_contain_text(re.compile("cordoned.*Loose cable"))
    first.get_by_role("link").click()
    expect(card(page, "Timeline")).to_contain_text("Loose cable.")


def test_schedules_show_their_next_run_or_their_pause(served, page):
    spec = JobSpec(name="nightly", run="python train.py", workdir=served.workdir, schedule="0 2 * * *")
    schedule = served.client.add_schedule(spec)
    page.goto(served.client.dashboard_link())
    page.get_by_role("link", name="Schedules").click()
    expect(card(page, "1 schedule")).to_contain_text(re.compile(r"nightly0 2 \* \* \* .+in \d"))
    schedule.pause()
    expect(card(page, "1 schedule")).to_contain_text("paused")
