"""Transformers as people write them, each with its plan, and a loop that trains any of them."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.checkpoint import checkpoint

import outlast
from outlast import parallel
from outlast.parallel.tensor.buckets import ShardBucket
from outlast.training import buckets

VOCABULARY, WIDTH, LENGTH = 53, 24, 6


class GroupedAttention(nn.Module):
    """Knows its heads by count, and draws dropout inside torch's own attention."""

    def __init__(self, kv_heads=5, normed=False):
        super().__init__()
        self.n_heads, self.n_kv_heads = 2 * kv_heads, kv_heads
        self.wq = nn.Linear(WIDTH, 8 * kv_heads)
        self.wk, self.wv = nn.Linear(WIDTH, 4 * kv_heads, bias=False), nn.Linear(WIDTH, 4 * kv_heads)
        self.wo = nn.Linear(8 * kv_heads, WIDTH)
        self.q_norm = nn.RMSNorm(4) if normed else nn.Identity()

    def forward(self, x):
        q = self.q_norm(self.wq(x).unflatten(-1, (self.n_heads, -1))).transpose(1, 2)
        k, v = (each(x).unflatten(-1, (self.n_kv_heads, -1)).transpose(1, 2) for each in (self.wk, self.wv))
        chance = 0.1 * self.training
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=chance, is_causal=True, enable_gqa=True)
        return self.wo(out.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(WIDTH, 37), nn.Linear(37, WIDTH), nn.Linear(WIDTH, 37)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return self.w2(self.drop(F.silu(self.w1(x)) * self.w3(x)))


class Grouped(nn.Module):
    def __init__(self, recompute=None, **options):
        super().__init__()
        self.attention, self.mlp, self.recompute = GroupedAttention(**options), GatedMlp(), recompute
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.1)

    def forward(self, x):
        if self.recompute is None or not torch.is_grad_enabled():
            return self.compute(x)
        return checkpoint(self.compute, x, use_reentrant=self.recompute == "reentrant")

    def compute(self, x):
        x = x + self.drop(self.attention(self.norm(x)))
        return x + self.drop(self.mlp(self.norm(x)))


class Fused(nn.Module):
    """One module for both halves, with fused projections and attention written out."""

    def __init__(self, interleaved=False, chance=0.1):
        super().__init__()
        self.heads, self.interleaved, self.chance = 6, interleaved, chance
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate_up, self.down = nn.Linear(WIDTH, 2 * 29), nn.Linear(29, WIDTH)

    def forward(self, x):
        if self.interleaved:
            q, k, v = self.qkv(x).unflatten(-1, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        else:
            q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = F.dropout((q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1), self.chance, self.training)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(F.gelu(gate) * up)


class Configured(nn.Module):
    """Starts from small weights, as GPT-2 does, and keeps its number of heads where no plan can set it."""

    def __init__(self):
        super().__init__()
        self.config = {"heads": 4}
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        nn.init.normal_(self.qkv.weight, std=0.06)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.config["heads"], -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class RecomputedDropout(GatedMlp):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return self.w2(checkpoint(self.drop, self.w1(x) * self.w3(x), use_reentrant=self.reentrant))


class Model(nn.Module):
    def __init__(self, block, **options):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=30)
        self.layers = nn.Sequential(block(**options), block(**options))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embed(tokens))))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 48, "intermediate_size": 50, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, tie_word_embeddings=True, attention_dropout=0.1, **sizes
    )
    model = LlamaForCausalLM(config)
    return model, model.tp_plan


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 4, 31, batch_first=True)


GROUPED = {
    "layers.*.attention.w[qkv]": ColwiseParallel(),
    "layers.*.attention.wo": RowwiseParallel(),
    "layers.*.mlp.w[13]": ColwiseParallel(),
    "layers.*.mlp.w2": RowwiseParallel(),
}
FUSED = {
    "layers.*.qkv": ColwiseParallel(),
    "layers.*.out": RowwiseParallel(),
    "layers.*.gate_up": ColwiseParallel(),
    "layers.*.down": RowwiseParallel(),
}
GATED = {"layers.*.w[13]": ColwiseParallel(), "layers.*.w2": RowwiseParallel()}
VOCABULARY_TOO = {
    "embed": RowwiseParallel(input_layouts=Replicate()),
    "head": ColwiseParallel(output_layouts=Replicate()),
}
GATHERED = {
    "layers.*.qkv": ColwiseParallel(output_layouts=Replicate()),
    "layers.*.out": RowwiseParallel(input_layouts=Replicate()),
    "embed": ColwiseParallel(output_layouts=Replicate()),
}
MODELS = {
    "grouped": lambda: (Model(Grouped), GROUPED | VOCABULARY_TOO),
    "fused": lambda: (Model(Fused), FUSED | VOCABULARY_TOO),
    "fused without dropout": lambda: (Model(Fused, chance=0), FUSED),
    "one key head": lambda: (Model(Grouped, kv_heads=1), GROUPED),
    "recomputed": lambda: (Model(Grouped, recompute=True), GROUPED),
    "reentrant": lambda: (Model(Grouped, recompute="reentrant"), GROUPED),
    "normed queries": lambda: (
        Model(Grouped, normed=True),
        GROUPED | {"layers.*.attention.q_norm": parallel.ReplicatedParallel()},
    ),
    "interleaved": lambda: (
        Model(Fused, interleaved=True),
        FUSED | {"layers.*.qkv": parallel.ColwiseParallel(head_dim=4, fused=1)},
    ),
    "gathered": lambda: (Model(Fused, interleaved=True), GATHERED),
    "encoder layers": lambda: (
        Model(encoder_layer),
        {"layers.*.linear1": "colwise", "layers.*.linear2": "rowwise"},
    ),
    "on meta, layer by layer": lambda: (Model(Fused), None),
    "normed queries on meta": lambda: MODELS["normed queries"](),
    "normed queries without dropout": lambda: MODELS["normed queries"](),
    "fine-tuned": lambda: (Model(Grouped), GROUPED | VOCABULARY_TOO),
    "llama": llama,
    "needless sum": lambda: (Model(Grouped), GROUPED | {"norm": parallel.ReplicatedParallel()}),
    "configured heads": lambda: (Model(Configured), {"layers.*.qkv": "colwise", "layers.*.out": "rowwise"}),
    "recomputed dropout": lambda: (Model(RecomputedDropout, reentrant=False), GATED),
    "reentrant dropout": lambda: (Model(RecomputedDropout, reentrant=True), GATED),
    "unplanned norm": lambda: (Model(Grouped, normed=True), GROUPED),
    "unplanned interleaving": lambda: (Model(Fused, interleaved=True), FUSED),
}


def documents(count):
    return torch.randint(VOCABULARY, (count, LENGTH + 1), generator=torch.Generator().manual_seed(count))


def loss_of(model, tokens):
    logits = model(tokens[:, :-1])
    return F.cross_entropy(getattr(logits, "logits", logits).flatten(0, 1), tokens[:, 1:].flatten())


def fine_tuning(model):
    """An optimizer that is made before the split, with named groups, for a model that is partly frozen."""
    first, second = model.layers
    for frozen in (first.attention, first.mlp.w1.weight, second.attention.wk, second.mlp.w2.weight):
        frozen.requires_grad_(False)
    matrices = [each for each in model.named_parameters() if each[1].dim() > 1]
    others = [each for each in model.named_parameters() if each[1].dim() == 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0, "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4, fused=True)


def train(name, split=True, steps=3, mistake=None, compiled=False, scaled=False, dtype=torch.float64):
    run = outlast.init(seed=3)
    buckets.BUCKET_BYTES, sends, send = 4096, [], ShardBucket.send
    ShardBucket.send = lambda bucket: sends.append(torch._C._current_graph_task_id() >= 0) or send(bucket)
    torch.manual_seed(run.rank if name == "gathered" else 0)
    model, plan = MODELS[name]()
    model.to(dtype).train(name != "normed queries without dropout")
    optimizer = fine_tuning(model) if name == "fine-tuned" else None
    if split and name == "on meta, layer by layer":
        weights = copy.deepcopy(model.state_dict())
        for layer in model.to("meta").layers:
            run.parallelize(layer, {path.removeprefix("layers.*."): style for path, style in FUSED.items()})
        model.to_empty(device="cpu").load_state_dict(weights)
        model.head.weight = model.embed.weight
        run.parallelize(model, VOCABULARY_TOO)
    elif split and name == "normed queries on meta":
        weights = copy.deepcopy(model.state_dict())
        run.parallelize(model.to("meta"), plan).to_empty(device="cpu").load_state_dict(weights)
        model.head.weight = model.embed.weight
    elif split:
        run.parallelize(model, plan)
    if mistake == "late initialisation":
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.1)
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = optimizer or (torch.optim.Adafactor if mistake == "Adafactor" else torch.optim.AdamW)(
        model.parameters(), lr=0.01, **({} if mistake else {"eps": 1e-4})
    )
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    run.track(model=model, optimizer=optimizer, average=average, scaler=scaler)
    if mistake == "own average":
        run.track(mean={name: each.detach().clone() for name, each in model.named_parameters()})
    forward = torch.compile(model, backend="eager") if compiled else model
    figures, shares = [], []
    for step in run.steps(documents(38), 16, 2, steps=steps):
        shares.append(0)
        for tokens in step:
            shares[-1] += 1
            step.backward(loss_of(forward, tokens.roll(run.rank) if mistake == "own data" else tokens))
            step.metric("rows", len(tokens), "sum")
        first = next(model.parameters()).grad
        if scaled and step.index == 1 and run.rank in (0, 2):
            first.add_(math.inf)
        scaler.unscale_(optimizer)
        if mistake == "own norm":
            torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
        by_hand = sum((each.grad.data**2).sum() for each in model.parameters() if each.requires_grad) ** 0.5
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        largest = first.abs().max()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.5)
        if mistake == "rank 0 alone" and run.rank == 0:
            loss_of(model, documents(2))
        if mistake == "own evaluation":
            loss_of(model, documents(8)[run.rank :: run.world_size])
        figures.append([step.loss, step.metrics["rows"], float(norm), float(by_hand), float(largest)])
    outcome = {
        "model": run.full_state_dict(model),
        "average": run.full_state_dict(average),
        "validation": run.evaluate(documents(7), lambda tokens: loss_of(model, tokens), 2),
        "outside the loop": loss_of(average.eval(), documents(3)).item(),
        "scale": scaler.get_scale(),
    }
    held = sum(each.numel() for each in model.parameters())
    return {"outcome": outcome, "figures": figures, "shares": shares, "held": held, "sent in backward": sends}
