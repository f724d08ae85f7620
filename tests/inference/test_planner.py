import json
import random
from collections import Counter
from functools import cache
from itertools import product

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from outlast.cli.mig import app
from outlast.inference.mig.planner import plan
from outlast.inference.mig.profiles import MODELS, models_called
from support.mig import BY_ID, is_legal, profile_name

(H100,) = models_called("H100")
IDS = {profile_name({"model": "H100"}, id): id for id in BY_ID}


@cache
def fit_on_one_gpu(ids):
    return len(ids) <= 7 and any(_placings(ids))


def _placings(ids, placed=()):
    if not ids:
        yield True
        return
    for start in BY_ID[ids[0]][3]:
        if is_legal(more := (*placed, (ids[0], start))):
            yield from _placings(ids[1:], more)


@cache
def brute_force(ids):
    """Tries every company for the first slice, by the fake driver's rules."""
    if not ids:
        return 0
    rest, fewest = Counter(ids[1:]), len(ids)
    for numbers in product(*(range(number + 1) for number in rest.values())):
        company = Counter(dict(zip(rest, numbers, strict=True)))
        if fit_on_one_gpu((ids[0], *company.elements())):
            fewest = min(fewest, 1 + brute_force(tuple((rest - company).elements())))
    return fewest


def planned(requests):
    layouts = plan(requests, H100.profiles)
    assert all(is_legal([(IDS[profile.name], start) for profile, start in layout]) for layout in layouts)
    assert Counter(profile for layout in layouts for profile, _ in layout) == Counter(requests)
    return layouts


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(H100.profiles), max_size=12))
def test_a_plan_is_legal_and_as_short_as_brute_force_finds(requests):
    assert len(planned(requests)) == brute_force(tuple(sorted(IDS[each.name] for each in requests)))


@pytest.mark.parametrize("seed", range(5))
def test_a_plan_for_a_thousand_slices_wastes_no_gpu_that_merging_two_would_save(seed):
    chance = random.Random(seed)
    layouts = planned(chance.choices(H100.profiles, [chance.random() ** 2 for _ in H100.profiles], k=1000))
    contents = Counter(tuple(IDS[profile.name] for profile, _ in layout) for layout in layouts)
    pairs = [(a, b) for a in contents for b in contents if a != b or contents[a] > 1]
    assert not any(fit_on_one_gpu(tuple(sorted(a + b))) for a, b in pairs)


def run_plan(*words):
    return CliRunner().invoke(app, ["plan", *words])


def gpus_of(*words):
    return json.loads(run_plan("--json", *words).stdout)["gpus"]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_seven_small_models_fit_on_one_gpu(model):
    (gpu,) = gpus_of("--gpu", model.name, "4GB:7")
    assert gpu == [{"profile": model.profiles[0].name, "start": start} for start in range(7)]
    assert len(gpus_of("--gpu", model.name, "4GB:8")) == 2


def test_a_lone_slice_leaves_room_for_the_largest_that_could_follow():
    assert gpus_of("--gpu", "h100", "3g.40gb") == [[{"profile": "3g.40gb", "start": 4}]]
    assert gpus_of("--gpu", "h100", "1G.10GB") == [[{"profile": "1g.10gb", "start": 6}]]


def test_memory_is_compared_with_what_a_slice_offers_and_not_with_its_name():
    assert gpus_of("--gpu", "H100-80GB", "10GB")[0][0]["profile"] == "1g.10gb"
    assert gpus_of("--gpu", "H100-80GB", "10GiB")[0][0]["profile"] == "1g.20gb"


def test_the_drawing_shows_each_slice_where_it_lies():
    drawing, summary = run_plan("--gpu", "H100", "3g.40gb", "2g.20gb,1g.10gb").stdout.splitlines()
    assert [cell.strip() for cell in drawing.split("|")[1:-1]] == ["2g.20gb", "1g.10gb", ".", "3g.40gb"]
    assert summary == "3 slices on 1 H100-80GB."


def test_a_mig_parted_config_has_the_counts_of_each_node():
    words = ["--gpu", "H100", "--mig-parted", "1g.10gb:16"]
    full, rest = ({"mig-enabled": True, "mig-devices": {"1g.10gb": number}} for number in (7, 2))
    assert yaml.safe_load(run_plan(*words).stdout) == {
        "version": "v1",
        "mig-configs": {"outlast": [{"devices": [0, 1], **full}, {"devices": [2], **rest}]},
    }
    assert yaml.safe_load(run_plan(*words, "--gpus-per-node", "2").stdout)["mig-configs"] == {
        "outlast-0": [{"devices": [0, 1], **full}],
        "outlast-1": [{"devices": [0], **rest}],
    }


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--gpu H100 1g.5gb", "has no slice for '1g.5gb'. It has 1g.10gb"),
        ("--gpu H100 100GB", "has no slice for '100GB'"),
        ("--gpu H100 large", "has no slice for 'large'"),
        ("--gpu H100 1g.10gb:many", "needs a number"),
        ("--gpu H100 1g.10gb:999999999", "at most 100,000"),
        ("--gpu A100 1g.10gb", "A100-40GB, A100-80GB."),
        ("--gpu V100 1g.10gb", "has no MIG"),
        ("--gpu H100-94GB 1g.10gb", "not in the tables"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_with_the_choices(words, complaint):
    result = run_plan(*words.split())
    assert result.exit_code == 2 and complaint in result.stderr and not result.stdout
