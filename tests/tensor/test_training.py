"""Real ranks train split models, and end where one process ends that never called run.parallelize."""

import pytest
import torch
from safetensors.torch import load_file

from outlast.parallel import PlanError
from outlast.training.errors import LoopUsageError
from outlast_checkpoint import export, verify
from support.replicas import on_replicas


def assert_same(ranks, reference, tolerance=1e-9, parts=("outcome", "figures")):
    for rank in ranks:
        assert not isinstance(rank, Exception), rank
        for part in parts:
            torch.testing.assert_close(rank[part], reference[part], rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        ("grouped", "4+3"),
        ("fused", "2+2+1"),
        ("fused", "2+2"),
        ("one key head", "3+2"),
        ("recomputed", "2+1"),
        ("reentrant", "2+1"),
        ("normed queries", "3"),
        ("normed queries on meta", "2+1"),
        ("fine-tuned", "3+1"),
        ("interleaved", "2+1"),
        ("gathered", "2+1"),
        ("encoder layers", "2+1"),
        ("on meta, layer by layer", "2+1"),
    ],
)
def test_a_split_model_trains_as_the_whole_one(models, name, degrees):
    (reference,) = on_replicas("1", models.train, name, split=False)
    ranks = on_replicas(degrees, models.train, name)
    assert_same(ranks, reference)
    assert all(norm > 0.5 for _, _, norm, *_ in reference["figures"]), "Nothing was clipped"
    assert ranks[0]["held"] < reference["held"]
    if degrees == "2+2+1":
        assert [rank["shares"][1] for rank in ranks] == [3, 3, 3, 3, 2]
        assert all(len(rank["sent in backward"]) > 6 and all(rank["sent in backward"]) for rank in ranks)


def test_a_hugging_face_llama_with_its_own_plan(models):
    (reference,) = on_replicas("1", models.train, "llama", split=False)
    # Its norms compute in float32, whatever the model's dtype.
    assert_same(on_replicas("2", models.train, "llama"), reference, tolerance=1e-5)


@pytest.mark.parametrize("name", ["normed queries", "fused"])
def test_rounding_in_half_precision_is_not_taken_for_a_wrong_plan(models, name):
    for rank in on_replicas("3", models.train, name, dtype=torch.bfloat16, steps=1):
        assert not isinstance(rank, Exception), rank


@pytest.mark.parametrize("name", ["fused without dropout", "normed queries without dropout"])
def test_a_compiled_model(models, name):
    (reference,) = on_replicas("1", models.train, name, split=False, steps=2)
    assert_same(on_replicas("2", models.train, name, compiled=True, steps=2), reference)


def test_an_overflow_in_one_part_makes_the_whole_replica_skip_the_step(models):
    options = {"scaled": True, "dtype": torch.float32}
    (reference,) = on_replicas("1", models.train, "fused", split=False, **options)
    assert reference["outcome"]["scale"] == 2**15
    assert_same(on_replicas("2+1", models.train, "fused", **options), reference, 1e-4, ["outcome"])


@pytest.mark.parametrize("name", ["fused", "one key head"])
def test_a_checkpoint_loads_at_any_degree_and_exports_whole(models, name, tmp_path):
    (reference,) = on_replicas("1", models.train, name, split=False, steps=4)
    env = {"OUTLAST_CHECKPOINT_PATH": str(tmp_path / "run")}
    for step, degrees in enumerate(["1", "3+2", "1", "2"]):
        ranks = on_replicas(degrees, models.train, name, split=degrees != "1", steps=step + 1, env=env)
        assert_same(ranks, {"figures": reference["figures"][step : step + 1]}, parts=["figures"])
    assert_same(ranks, reference, parts=["outcome"])
    verify(tmp_path / "run")
    export(tmp_path / "run", tmp_path / "model.safetensors")
    exported = load_file(tmp_path / "model.safetensors")
    weights = reference["outcome"]["model"]
    assert weights.keys() - exported.keys() <= {"head.weight"}
    torch.testing.assert_close(exported, {key: weights[key] for key in exported}, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "options", "kind", "words"),
    [
        ("unplanned norm", {}, PlanError, "attention.q_norm.weight"),
        ("unplanned interleaving", {}, PlanError, "something else between layers.0.qkv and layers.0.out"),
        ("configured heads", {"dtype": torch.bfloat16}, PlanError, "something else between layers.0.qkv"),
        ("needless sum", {}, PlanError, "the whole gradient of norm."),
        ("recomputed dropout", {}, PlanError, "Checkpoint the whole module"),
        ("reentrant dropout", {}, PlanError, "Checkpoint the whole module"),
        ("fused", {"compiled": True}, PlanError, "dropout between layers.0.qkv"),
        ("fused", {"mistake": "Adafactor"}, LoopUsageError, "Adafactor updates a parameter from more"),
        ("fused", {"mistake": "late initialisation"}, LoopUsageError, "initialised after"),
        ("fused", {"mistake": "own average"}, LoopUsageError, "track copy.deepcopy(model)"),
        ("fused", {"mistake": "own data"}, PlanError, "different losses"),
        ("fused", {"mistake": "own norm"}, LoopUsageError, "cat() of a split parameter's gradient"),
        ("fused", {"mistake": "rank 0 alone"}, LoopUsageError, "Rank 0 has come to a forward pass"),
        ("fused", {"mistake": "own evaluation"}, LoopUsageError, "different inputs"),
    ],
)
def test_what_would_train_wrongly_is_refused(models, name, options, kind, words):
    for error in on_replicas("2", models.train, name, **options):
        assert isinstance(error, kind) and words in str(error), error
