"""Whatever real state dicts hold comes back exactly, and what does not fit is named."""

import argparse
import json
import random
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from outlast_checkpoint import Checkpointer, CheckpointMismatchError, list_checkpoints, tree
from support.checkpoints import assert_same


@pytest.fixture(params=["checkpoint", "codec"])
def carry(request, url):
    """Moves one state into another, through storage or as a live transfer does."""

    def through_storage(source, target):
        with Checkpointer(url) as checkpoints:
            checkpoints.save(1, source)
        with Checkpointer(url) as checkpoints:
            assert checkpoints.restore(target) == 1

    def through_codec(source, target):
        skeleton, tensors = tree.flatten(source)
        tree.load(target, json.loads(json.dumps(skeleton, allow_nan=False)), tensors)

    return through_storage if request.param == "checkpoint" else through_codec


def training(seed, optimizer_type=torch.optim.AdamW, width=8):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1))
    optimizer = optimizer_type(model.parameters(), lr=0.1)
    stages = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 3])]
    scheduler = lr_scheduler.SequentialLR(optimizer, stages, [2])
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "rng": torch.default_generator,
    }


def train(state, steps):
    for _ in range(steps):
        state["scaler"].scale(state["model"](torch.randn(6, 4)).square().mean()).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["optimizer"].zero_grad()
        state["scheduler"].step()


@pytest.mark.parametrize(("steps_before", "steps_in_target"), [(3, 0), (0, 2), (3, 1)])
def test_training_goes_on_as_if_never_stopped(carry, steps_before, steps_in_target):
    undisturbed = training(0)
    train(undisturbed, steps_before + 4)

    resumed = training(1)
    train(resumed, steps_in_target)
    stopped = training(0)
    train(stopped, steps_before)
    stopped["rng"] = torch.Generator().set_state(torch.get_rng_state())
    torch.manual_seed(99)
    carry(stopped, resumed)
    train(resumed, 4)

    assert_same(resumed, undisturbed)


def test_tensors_of_every_dtype_and_layout(carry):
    def make(seed):
        torch.manual_seed(seed)
        noise = torch.randint(0, 256, (6, 32), dtype=torch.uint8)
        names = (
            "bfloat16 float16 float64 float8_e4m3fn float8_e5m2 float8_e8m0fnu int8 uint16 int64 complex128"
        )
        return {
            "dtypes": {name: noise.clone().view(getattr(torch, name)) for name in names.split()},
            "bool": torch.rand(9) > 0.5,
            "scalar": torch.randn(()),
            "empty": torch.empty(0, 3),
            "transposed": torch.randn(700, 900).t(),
            "strided": torch.randn(50, 50)[3::2, 1::3],
            "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
            "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
            "parameter": nn.Parameter(torch.randn(3)),
            "sparse": torch.randn(5, 5).relu().to_sparse(),
            "in a list": [torch.randn(2), (torch.randn(3), 1)],
            "awkward/keys": {
                0: torch.randn(1),
                "0": torch.randn(1),
                "": torch.randn(1),
                "\u00e9\n": torch.randn(1),
            },
            "__metadata__": torch.randn(2),
        }

    target = make(1)
    in_place = dict(target)
    carry(make(0), target)
    assert_same(target, make(0))
    assert all(target[name] is value for name, value in in_place.items())


def test_plain_values_keep_their_types(carry):
    values = {
        "numbers": [1, 2**80, -0.0, 1e-320, float("inf"), 2 + 1j, True, None],
        "containers": [(1, (2,)), {3}, frozenset("a"), deque([1], maxlen=4), Counter({5: 2}), range(1, 9, 2)],
        "keys": {1: "a", (2, 3): "b", None: "c", 0.5: "d", "tensor": "e"},
        "text": ["\ud800", b"\xff\x00", Path("a/b"), torch.__version__],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        "numpy": [np.float32(0.1), np.float64(0.1), np.int8(-3), np.bool_(True), np.str_("x")],
        "python_rng": random.Random(0).getstate(),
    }
    arrays = [
        np.arange(6).reshape(2, 3).T,
        np.empty((0, 2)),
        np.array(3.0),
        np.arange(9000, dtype=">i4")[::-1],
    ]
    target = {"values": {"stale": 1}, "arrays": None, "nan": 0.0}
    carry({"values": values, "arrays": arrays, "nan": float("nan")}, target)

    assert repr(target["values"]) == repr(values)
    assert target["nan"] != target["nan"]
    for restored, array in zip(target["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(restored, array, strict=True)


def test_random_generators_continue_their_streams(carry):
    def make(seed):
        return {
            "python": random.Random(seed),
            "new": np.random.default_rng(seed),
            "old": np.random.RandomState(seed),
        }

    target = make(1)
    carry(make(0), target)
    assert [rng.random() for rng in target.values()] == [rng.random() for rng in make(0).values()]


def test_containers_and_arrays_change_in_place(carry):
    history, counts, array, seen = [9], defaultdict(int), np.zeros(3), {9}
    carry(
        {"extra": {"history": [1, 2], "counts": {"a": 1}, "array": np.ones(3)}, "seen": {1}},
        {"extra": {"history": history, "counts": counts, "array": array}, "seen": seen},
    )
    assert (history, counts, array.tolist(), seen) == ([1, 2], {"a": 1}, [1, 1, 1], {1})


def language_model(seed, tied):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(url):
    with Checkpointer(url) as checkpoints:
        checkpoints.save(1, {"model": language_model(0, tied=True)}).result()
        assert list_checkpoints(url)[0].size < 1.1 * 512 * 64 * 4
        for tied in (True, False):
            model = language_model(1, tied)
            checkpoints.restore({"model": model})
            assert (model[0].weight is model[1].weight) == tied
            assert all(torch.equal(layer.weight, language_model(0, True)[0].weight) for layer in model)


def test_different_weights_do_not_go_into_tied_ones(carry):
    with pytest.raises(CheckpointMismatchError, match=r"model/1.weight: tied to model/0.weight"):
        carry({"model": language_model(0, tied=False)}, {"model": language_model(1, tied=True)})


class WithExtras(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.lazy = nn.LazyLinear(2)
        self.register_buffer("mask", torch.full((3,), len(note), dtype=torch.uint8))
        self.note = note

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_extra_state_lazy_modules_and_wrappers(carry):
    source, target = WithExtras("saved"), WithExtras("new")
    source.lazy(torch.ones(1, 5))
    carry({"model": nn.DataParallel(source)}, {"model": target})
    assert target.note == "saved"
    assert_same({"model": target}, {"model": source})


class Replay:
    def __init__(self, size):
        self.items = torch.arange(size)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def test_an_object_may_change_the_shape_of_its_state(carry):
    replay = Replay(0)
    carry({"replay": Replay(5)}, {"replay": replay})
    assert replay.items.tolist() == [0, 1, 2, 3, 4]


def test_some_of_the_names_can_be_restored(carry):
    target = {"model": training(1)["model"]}
    carry(training(0), target)
    assert_same(target, {"model": training(0)["model"]})


def test_a_mismatch_names_keys_and_shapes_and_changes_nothing(carry):
    def make(seed, width, extra):
        torch.manual_seed(seed)
        layers = {"same": nn.Linear(2, 2), "wide": nn.Linear(2, width), extra: nn.Linear(1, 1)}
        return {"model": nn.ModuleDict(layers), "step": seed}

    target = make(1, 4, "new")
    with pytest.raises(CheckpointMismatchError) as raised:
        carry(make(0, 3, "old"), target)

    assert "model/wide.weight: float32 [3, 2] in the checkpoint, float32 [4, 2] here" in str(raised.value)
    assert "model/new.weight: float32 [1, 1] here, missing from the checkpoint" in str(raised.value)
    assert "model/old.bias: float32 [1] in the checkpoint, missing here" in str(raised.value)
    assert_same(target, make(1, 4, "new"))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ({"a": 1}, {"b": 1}, "b: not in the checkpoint, which holds a"),
        ({"a": torch.ones(2)}, {"a": torch.ones(2).double()}, r"float32 \[2\] in the checkpoint, float64"),
        ({"a": 1}, {"a": torch.ones(2)}, "a: a Tensor here, but not in the checkpoint"),
        ({"a": torch.ones(2)}, {"a": nn.Linear(1, 1)}, "a: a tensor in the checkpoint"),
        ({"a": [torch.ones(2)]}, {"a": [torch.ones(2)] * 2}, "1 items in the checkpoint, 2 here"),
        ({"a": torch.ones(2)}, {"a": torch.ones(2, device="meta")}, "to_empty"),
        ({"a": {"other": 1}}, {"a": Replay(1)}, "a: refused its state. KeyError"),
        (
            training(0),
            {"optimizer": training(0, torch.optim.SGD)["optimizer"]},
            "AdamW in the checkpoint, SGD",
        ),
        (training(0), {"optimizer": training(0, width=9)["optimizer"]}, r"parameter 0 is \[8, 4\] in the"),
    ],
)
def test_mismatches(source, target, message):
    with pytest.raises(CheckpointMismatchError, match=message):
        tree.load(target, *tree.flatten(source))


def test_what_cannot_be_saved_is_refused_by_its_path(url):
    loop = {}
    loop["again"] = loop
    with Checkpointer(url) as checkpoints:
        with pytest.raises(TypeError, match="config/args, a Namespace"):
            checkpoints.save(1, {"config": {"args": argparse.Namespace()}})
        with pytest.raises(ValueError, match="contains itself"):
            checkpoints.save(1, loop)
        with pytest.raises(TypeError, match="must be a dict"):
            checkpoints.save(1, nn.Linear(1, 1))
        checkpoints.save(1, {}).result()
