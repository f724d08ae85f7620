"""The loop in one process, against plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import outlast
from outlast.training.errors import LoopUsageError, NonFiniteLossError


def data(samples=22):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(samples, 4, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


def start(model=None, exact=False, **more):
    run = outlast.init(seed=3, exact=exact)
    model = (model or nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    run.track(model=model, optimizer=optimizer, **more)
    return run, model, optimizer


def train(run, model, optimizer, dataset, **options):
    losses = []
    for step in run.steps(dataset, 8, 3, **options):
        for inputs, targets in step:
            step.backward(F.mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(step.loss)
    return losses


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_it_trains_as_a_plain_loop_over_whole_batches_does(exact, drop_last):
    run, model, optimizer = start(exact=exact)
    plain = copy.deepcopy(model)
    losses = train(run, model, optimizer, data(), epochs=2, shuffle=False, drop_last=drop_last)
    plain_optimizer, plain_losses = torch.optim.AdamW(plain.parameters(), lr=0.05), []
    for inputs, targets in [*DataLoader(data(), 8, drop_last=drop_last)] * 2:
        (loss := F.mse_loss(plain(inputs), targets)).backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        plain_losses.append(loss.item())
    assert losses == pytest.approx(plain_losses, abs=1e-12)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


def test_weights_give_the_mean_over_tokens_and_zero_is_ignored():
    run, model, _ = start()
    inputs, targets = data(9).tensors
    counted = torch.tensor([1, 1, 0, 0, 0, 0, 1, 0, 0]).bool()
    expected = F.mse_loss(model(inputs[counted]), targets[counted])
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    for step in run.steps(TensorDataset(inputs, targets, counted), 9, 3, steps=1, shuffle=False):
        for x, y, mask in step:
            step.backward(F.mse_loss(model(x[mask]), y[mask]), weight=mask.sum())  # NaN where there are none
            step.metric("tokens", mask.sum(), "sum")
            step.metric("error", F.mse_loss(model(x[mask]), y[mask]))
        assert step.loss == pytest.approx(expected.item())
        assert step.metrics == {"tokens": 3, "error": pytest.approx(step.loss)}
        torch.testing.assert_close(tuple(each.grad for each in model.parameters()), gradients)


def test_unused_and_frozen_parameters_have_no_gradient_until_they_are_used():
    model = nn.ModuleDict({name: nn.Linear(4, 1) for name in ("always", "never", "thawed")})
    model["thawed"].requires_grad_(False)
    run, model, _ = start(model)
    for step in run.steps(data(), 8, 4, steps=2):
        model["thawed"].requires_grad_(step.index == 1)
        for inputs, _ in step:
            step.backward((model["always"](inputs) + model["thawed"](inputs)).mean())
        has_gradient = {name for name, layer in model.items() if layer.weight.grad is not None}
        assert has_gradient == {"always", *["thawed"] * step.index}
        model.zero_grad()


def test_a_layer_used_twice_under_reentrant_checkpointing_gets_both_gradients():
    run, model, _ = start(nn.Linear(4, 4))
    inputs = data(8).tensors[0]
    (expected,) = torch.autograd.grad(model(model(inputs)).mean(), model.weight)
    for step in run.steps(data(8), 8, 4, steps=1):
        for x, _ in step:
            hidden = checkpoint(model, x.requires_grad_(), use_reentrant=True)
            step.backward(checkpoint(model, hidden, use_reentrant=True).mean())
        torch.testing.assert_close(model.weight.grad, expected)


def test_buffers_are_those_of_the_first_micro_batch():
    run, model, _ = start(nn.BatchNorm1d(4))
    expected = copy.deepcopy(model)
    expected(data().tensors[0][:4])
    for step in run.steps(data(), 12, 4, steps=1, shuffle=False):
        for inputs, _ in step:
            assert model.num_batches_tracked == 0
            step.backward(model(inputs).mean())
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_a_grad_scaler_is_applied_and_its_overflows_pass_through():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126)
    run, model, optimizer = start(scaler=scaler)
    model.float()
    skipped = 0
    for step in run.steps(data(), 8, 4, steps=12):
        before = model[0].weight.clone()
        for inputs, targets in step:
            step.backward(100 * F.mse_loss(model(inputs.float()), targets.float()))
        scaler.step(optimizer)
        scaler.update()
        skipped += torch.equal(before, model[0].weight)
    assert 0 < skipped < 12
    assert scaler.get_scale() == 2.0 ** (126 - skipped)
    assert model[0].weight.isfinite().all()


def test_a_stream_draws_the_same_with_and_without_loader_workers():
    def drawn(num_workers):
        run, model, _ = start()
        batches = []
        for step in run.steps(
            lambda step, micro: torch.randn(2, 4).double(), 4, 2, steps=3, num_workers=num_workers
        ):
            for batch in step:
                batches.append(batch)
                step.backward(model(batch).mean())
            model.zero_grad()
        return torch.stack(batches)

    alone = drawn(0)
    assert torch.equal(alone, drawn(2))
    assert len(alone.unique()) == alone.numel()


def test_evaluation_is_the_unpadded_mean_in_eval_mode():
    run, model, _ = start(nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 1)))
    inputs, targets = data().tensors
    mean = run.evaluate(data(), lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch_size=5)
    assert model.training
    assert mean == pytest.approx(F.mse_loss(model.eval()(inputs), targets).item())


def test_a_rerun_resumes_from_the_final_checkpoint(tmp_path, monkeypatch):
    whole = train(*start(), data(), steps=7)
    monkeypatch.setenv("OUTLAST_CHECKPOINT_PATH", str(tmp_path))
    assert train(*start(), data(), steps=4) + train(*start(), data(), steps=7) == whole


def test_a_rerun_keeps_its_learning_rate_and_what_it_had_unfrozen(tmp_path, monkeypatch):
    def final_weights(steps):
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.1)
        run, model, optimizer = start(model)
        run.track(scheduler=(scheduler := torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)))
        for step in run.steps(data(), 8, 4, steps=steps):
            if step.index == 2:
                model[0].requires_grad_(True)
            for inputs, targets in step:
                step.backward(F.mse_loss(model(inputs), targets))
            optimizer.step()
            scheduler.step()
        return model.state_dict()

    whole = final_weights(7)
    monkeypatch.setenv("OUTLAST_CHECKPOINT_PATH", str(tmp_path))
    final_weights(4)
    torch.testing.assert_close(final_weights(7), whole, rtol=0, atol=0)


def test_sparse_adam_gets_sparse_gradients():
    run, table = outlast.init(), nn.Embedding(9, 2, sparse=True)
    optimizer, before = torch.optim.SparseAdam(table.parameters()), table.weight.clone()
    run.track(table=table, optimizer=optimizer)
    for step in run.steps(torch.arange(4), 4, 2, steps=1):
        for rows in step:
            step.backward(table(rows).sum())
        optimizer.step()
    assert (table.weight != before).any(1).tolist() == [True] * 4 + [False] * 5


def test_a_nan_loss_stops_before_the_optimizer_sees_it():
    run, model, optimizer = start()
    dataset = data()
    dataset.tensors[0][12] = torch.nan
    with pytest.raises(NonFiniteLossError, match="micro-batch 1 of step 1"):
        train(run, model, optimizer, dataset, steps=3, shuffle=False)
    assert model[0].weight.isfinite().all()


def leave_early(step, loss):
    for _ in step:
        step.backward(loss())
        break


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (leave_early, "did not run to its end"),
        (lambda step, loss: None, "did not run to its end"),
        (lambda step, loss: list(step), "was not called"),
        (lambda step, loss: [step.backward(loss()) for _ in step for _ in range(2)], "called twice"),
        (lambda step, loss: step.backward(loss()), "belongs inside"),
        (lambda step, loss: step.loss, "known only after"),
        (lambda step, loss: [loss().backward() for _ in step], "pass them to step.backward"),
        (lambda step, loss: [step.backward(loss()) for _ in step], "neither applied nor cleared"),
    ],
)
def test_misuse_of_a_step_raises(body, complaint):
    run, model, _ = start()
    with pytest.raises(LoopUsageError, match=complaint):
        for step in run.steps(data(), 8, 4, steps=2):
            body(step, lambda: model(data().tensors[0]).mean())


class Endless(IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("dataset", "options", "complaint"),
    [
        (Endless(), {"steps": 1}, r"fn\(step, micro_index\)"),
        (DataLoader(data()), {"steps": 1}, "not a DataLoader"),
        (data(), {}, "either steps= or epochs="),
        (data(), {"steps": 1e4}, "whole number"),
        (data(4), {"steps": 1, "drop_last": True}, "make no batch"),
        (lambda step, micro: 0, {"epochs": 1}, "no epochs"),
    ],
)
def test_data_that_cannot_be_shared_out_is_refused(dataset, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        start()[0].steps(dataset, 8, 4, **options)


def test_state_that_would_be_lost_or_reduced_twice_is_refused():
    run, model, optimizer = start()
    with pytest.raises(TypeError, match="Track a dict"):
        run.track(best=0.5)
    optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    with pytest.raises(LoopUsageError, match="belong to nothing tracked"):
        train(run, model, optimizer, data(), steps=1)
    with pytest.raises(LoopUsageError, match="lazy layers"):
        outlast.init().track(model=nn.LazyLinear(1))
    with pytest.raises(LoopUsageError, match="DistributedDataParallel"):
        outlast.init().track(model=nn.parallel.DistributedDataParallel(model))
