"""From a real trainer's death on a real cluster to what the browser shows."""

import re
from contextlib import closing

from playwright.sync_api import expect

from support.cluster import Cluster
from support.training import Trial


def test_a_killed_rank_shows_on_the_jobs_page(browser, tmp_path):
    with Cluster(nodes=1, cpus=2) as cluster, closing(browser.new_page()) as page:
        trial = Trial(tmp_path, steps=12, faults=[{"at": "forward", "step": 6, "rank": 1}])
        trial.submit(cluster, workers=2)
        page.goto(cluster.json("dashboard", "trial")["url"])
        trial.finish()
        expect(page.locator(".heading")).to_contain_text("succeeded")
        expect(page.locator(".timeline")).to_contain_text(re.compile("ambiguous.*rank 1.*SIGKILL.*submitted"))
        expect(page.locator(".loss .rule.failure")).to_have_count(1)
        expect(page.locator(".ranks .bar")).to_have_count(2)

        plot = page.get_by_role("img", name="Loss by step")
        plot.hover(position={"x": plot.bounding_box()["width"] - 2, "y": 20})
        last_loss = trial.trace("step")[-1]["loss"]
        expect(plot.locator(".tip")).to_have_text(f"Step 12Loss {last_loss:.4g}")
