"""`/metrics`, and the Grafana dashboard and alert rules that read it."""

import json
import re
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from outlast.controller import metrics
from outlast.controller.messages import NodeState

REPOSITORY = Path(__file__).parents[2]
MONITORING = REPOSITORY / "deploy" / "monitoring"


def scrape(served):
    families = text_string_to_metric_families(served.http.get("/metrics").raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def values(samples, metric, **labels):
    wanted = [sample for sample in samples if sample.name == f"outlast_{metric}"]
    return [sample.value for sample in wanted if labels.items() <= sample.labels.items()]


@pytest.fixture
def samples(served):
    served.nodes["c"].standing = (NodeState.QUARANTINED, "Xid 79", True)
    served.supervisor(served.submit(name="broken").id).report(state="FAILED")
    served.supervisor(served.submit(name="gpt", workers=2).id).report(
        state="RUNNING",
        world_size=2,
        step=40,
        step_seconds=0.5,
        rank_step_seconds=[0.1, 0.3],
        loss=2.5,
        restarts=3,
        checkpoint_at=time.time() - 1000,
        time_spent={"productive": 75, "recovering": 25},
    )
    served.submit(name="queued", workers=3)
    return scrape(served)


def test_metrics_tell_the_state_of_jobs_and_nodes(samples):
    expected = {
        "goodput_ratio": 0.75,
        "step_seconds": 0.5,
        "world_size": 2,
        "recoveries_total": 3,
        "step": 40,
    }
    for metric, value in (expected | {"loss": 2.5, "slowest_rank_ratio": 1.5}).items():
        assert values(samples, f"job_{metric}", name="gpt") == [pytest.approx(value)], metric
    assert values(samples, "job_checkpoint_age_seconds") == [pytest.approx(1000, abs=100)]
    assert values(samples, "job_time_spent_seconds", name="gpt", use="recovering") == [25]
    assert values(samples, "job_state", name="broken", state="FAILED") == [1]
    assert values(samples, "job_state", name="queued") == []
    assert values(samples, "jobs", state="QUEUED") == [1]
    assert values(samples, "queue_longest_wait_seconds")[0] > 0
    assert (
        values(samples, "nodes", state="HEALTHY")
        == values(samples, "healthy_capacity", resource="cpu")
        == [2]
    )
    assert values(samples, "node_out_of_service", name="c", state="QUARANTINED") == [1]


def test_the_dashboard_and_the_alerts_use_only_series_that_exist(samples):
    groups = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [rule["expr"] for group in groups for rule in group["rules"]]
    queries += [target["expr"] for panel in panels for target in panel["targets"]]
    selectors = re.findall(r"(outlast_\w+)(?:\{(.*?)\})?", "\n".join(queries))
    assert len(selectors) >= len(queries) > 20
    for metric, matchers in selectors:
        series = [sample.labels | {"instance": ""} for sample in samples if sample.name == metric]
        assert series, metric
        for label, wanted in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
            assert label in series[0], (metric, label)
            if not wanted.startswith("$"):
                known = {sample.labels.get(label) for sample in samples}
                assert set(wanted.split("|")) <= known, (metric, wanted)


def test_every_metric_is_documented(samples):
    manual = (REPOSITORY / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"^\| `(outlast_\w+)`", manual, re.MULTILINE)) == {each.name for each in samples}


def test_series_are_bounded_and_a_finished_job_gives_up_its_own(served, monkeypatch):
    monkeypatch.setattr(metrics, "MOST_JOBS", 2)
    for _ in range(3):
        served.supervisor(served.submit().id).report(state="FAILED")
    for _ in range(3):
        served.submit()
    samples = scrape(served)
    assert (
        values(samples, "job_state", state="FAILED") == values(samples, "job_state", state="STARTING") == [1]
    )
    assert values(samples, "jobs_omitted") == [2]

    monkeypatch.setattr(metrics, "FINISHED_SECONDS", 0)
    assert values(scrape(served), "job_state", state="FAILED") == []


def test_a_scrape_does_not_keep_an_idle_cluster_running(served):
    before = served.core.last_used
    assert scrape(served) and served.core.last_used == before
