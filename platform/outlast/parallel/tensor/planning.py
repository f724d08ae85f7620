"""From a plan and a model to what is cut, where, and with what. Nothing is changed here."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn

from outlast.parallel.tensor.cuts import Cut
from outlast.parallel.tensor.styles import PlanError, Style, understand
from outlast_checkpoint.parts import part_of

_HEAD_SIZE = re.compile(r"(\w+_)?head_?(dim|size)|(d|dim)_(per_)?head|d_kv?|hd|key_value_proj_dim")
_HEAD_COUNT = re.compile(r"(\w+_|n)?(kv)?heads?(_kv)?|n?h|n_?kv")
_ALL_HEADS_WIDTH = re.compile(r"all_head_size|inner_dim|split_size|(q|kv)_(dim|size)")
_ALIGNMENTS = (64, 32, 16, 8)
"""Tensor cores want widths in multiples of these."""
_UNITS_PER_RANK = 16
"""With fewer, aligning the shards would cost more in imbalance than it gains."""


class Layer(NamedTuple):
    path: tuple[str, ...]
    module: Any
    style: Style

    @property
    def name(self) -> str:
        return ".".join(self.path) or "the model"

    @property
    def dim(self) -> int:
        """The dimension of its weight that is cut."""
        return int((self.style.kind == "row") != isinstance(self.module, nn.Embedding))

    @property
    def width(self) -> int:
        return self.module.weight.shape[self.dim]


class Count(NamedTuple):
    """An attribute by which a module's forward pass knows how many heads it has."""

    owner: nn.Module
    name: str
    per_unit: int


@dataclass
class Stretch:
    """Columns and the row that they feed, between which activations stay split. Or one layer alone."""

    name: str
    units: int
    layers: list[tuple[Layer, Cut]]
    is_attention: bool = False
    counts: list[Count] = field(default_factory=list)


def read_plan(model: nn.Module, plan: Any, full_degree: int) -> tuple[list[Stretch], list[Layer]]:
    """The stretches, and the modules that are whole but work inside one."""
    matched = _match(model, plan)
    replicated = [each for each in matched if each.style.kind == "replicated"]
    layers = [_checked(each) for each in matched if each.style.kind != "replicated"]
    if not layers:
        raise PlanError("The plan splits no layer")
    layers += _tied_to(layers, model)
    stretches = [_alone(each, full_degree) for each in layers if each.style.alone]
    described: set[nn.Module] = set()
    for columns, row in _pair([each for each in layers if not each.style.alone]):
        owners = _owners(model, [*columns, row])
        if len(columns) == 1 and columns[0].width == 2 * row.width:
            # Fused grouped-query attention or a fused gated MLP. One module may hold both, in that order.
            owners = [each for each in owners if each not in described]
        stretches.append(_paired(columns, row, owners, full_degree))
        described.update(owners if stretches[-1].is_attention else [])
    _check_ties(stretches)
    return stretches, replicated


def _match(model: nn.Module, plan: Any) -> list[Layer]:
    found: dict[nn.Module, Layer] = {}
    for pattern, given in plan.items() if isinstance(plan, Mapping) else [("", plan)]:
        if not isinstance(pattern, str):
            raise PlanError(
                f"A plan's keys are paths such as 'layers.*.mlp.up', not {type(pattern).__name__}s"
            )
        style = understand(given, pattern or "the plan")
        for path, module in _resolve(model, pattern):
            layer = Layer(path, module, style)
            if found.setdefault(module, layer).style != style:
                raise PlanError(f"The plan gives {layer.name} two different styles")
    return [found[module] for module in model.modules() if module in found]


def _resolve(model: nn.Module, pattern: str) -> list[tuple[tuple[str, ...], nn.Module]]:
    reached: list[tuple[tuple[str, ...], nn.Module]] = [((), model)]
    for token in pattern.split(".") if pattern else []:
        children = [((*path, name), child) for path, each in reached for name, child in each.named_children()]
        reached = [(path, child) for path, child in children if fnmatchcase(path[-1], token)]
        if not reached:
            names = ", ".join([*dict.fromkeys(path[-1] for path, _ in children)][:20]) or "no submodules"
            raise PlanError(
                f"The plan's {pattern!r} matches nothing. In place of {token!r} there is: {names}"
            )
    return reached


def _checked(layer: Layer) -> Layer:
    module, kind = layer.module, type(layer.module)
    if any(map(part_of, module.parameters(recurse=False))):
        raise PlanError(f"The weight of {layer.name} has been split already. Name tied layers in one plan")
    if kind not in (nn.Linear, nn.Embedding) or type(module.weight) is not nn.Parameter:
        advice = "Name the layers inside it, or leave it and any layer tied to it out of the plan"
        if isinstance(module, nn.MultiheadAttention | nn.modules.linear.NonDynamicallyQuantizableLinear):
            advice = "Write nn.MultiheadAttention with Linear layers, or leave it out of the plan"
        raise PlanError(
            f"{layer.name} is a {kind.__name__}, and only a plain nn.Linear or nn.Embedding can be split. "
            + advice
        )
    if kind is nn.Embedding:
        if module.max_norm is not None or module.sparse or module.scale_grad_by_freq:
            raise PlanError(f"{layer.name}: max_norm, sparse and scale_grad_by_freq cannot be split")
        if layer.style.kind == "row":
            return layer._replace(style=layer.style._replace(alone=True))
    return layer


def _tied_to(layers: list[Layer], model: nn.Module) -> Iterator[Layer]:
    """An output layer in the plan takes its tied embedding with it, and the other way round."""
    planned = {each.module for each in layers}
    by_parameter = {id(parameter): each for each in layers for parameter in each.module.parameters()}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False) if module not in planned else ():
            if (twin := by_parameter.get(id(parameter))) is None or parameter is not twin.module.weight:
                continue
            if not twin.style.alone or parameter is not getattr(module, "weight", None):
                raise PlanError(f"{name} shares its weight with {twin.name}. Give both the same style")
            is_row = bool(twin.dim) != isinstance(module, nn.Embedding)
            yield _checked(Layer(tuple(name.split(".")), module, Style("row" if is_row else "column", True)))


def _pair(layers: list[Layer]) -> Iterator[tuple[list[Layer], Layer]]:
    """A column feeds the row nearest to it in the module tree, and of several the next one defined."""
    rows = [index for index, each in enumerate(layers) if each.style.kind == "row"]
    fed: dict[int, list[Layer]] = {index: [] for index in rows}
    for index, column in enumerate(layers):
        if index in fed:
            continue
        if not rows:
            raise PlanError(
                f"{column.name} gives each rank a part of its output, but the plan has no RowwiseParallel "
                "layer to take it. Add that, or gather the output with output_layouts=Replicate()"
            )
        near = [*[row for row in rows if row > index][:1], *[row for row in rows if row < index][-1:]]
        fed[max(near, key=lambda row: _affinity(column, layers[row]))].append(column)
    for index, columns in fed.items():
        if not columns:
            raise PlanError(
                f"{layers[index].name} expects a split input, but no ColwiseParallel layer feeds it. "
                "Add that, or have it split a whole input with input_layouts=Replicate()"
            )
        yield columns, layers[index]


def _affinity(column: Layer, row: Layer) -> tuple[int, bool]:
    return _shared_depth([column, row]), column.width == row.width


def _shared_depth(layers: Sequence[Layer]) -> int:
    levels = zip(*(each.path for each in layers), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _owners(model: nn.Module, layers: Sequence[Layer]) -> list[nn.Module]:
    """The modules that hold these layers, up to the first that holds them all."""
    depth = _shared_depth(layers)
    paths = {each.path[:end]: None for each in layers for end in range(len(each.path) - 1, depth - 1, -1)}
    return [model.get_submodule(".".join(path)) for path in paths]


def _numbers(owners: Sequence[nn.Module], names: re.Pattern[str]) -> list[tuple[nn.Module, str, int]]:
    return [
        (owner, name, value)
        for owner in owners
        for name, value in vars(owner).items()
        if type(value) is int and value > 0 and names.fullmatch(name.lower())
    ]


def _alone(layer: Layer, full_degree: int) -> Stretch:
    units = _aligned_units(layer.width, full_degree)
    return Stretch(layer.name, units, [(layer, Cut(layer.dim, units, (layer.width,)))])


def _paired(columns: list[Layer], row: Layer, owners: list[nn.Module], full_degree: int) -> Stretch:
    name = f"{', '.join(each.name for each in columns)} and {row.name}"
    head_dim = next((each.style.head_dim for each in columns if each.style.head_dim is not None), None)
    if head_dim is None and (len(columns) > 2 or any(each.width != row.width for each in columns)):
        head_dim = _head_dim(owners, row.width)
    sections = [_sections(each, columns, row.width, has_heads=head_dim is not None) for each in columns]
    widths = [row.width, *(width for each in sections for width in each)]
    is_attention, common = head_dim is not None or len(widths) > 3, math.gcd(*widths)
    if head_dim is not None:
        if type(head_dim) is not int or head_dim < 1 or common % head_dim:
            raise PlanError(f"{name} have widths of {widths}, which are not whole heads of {head_dim!r}")
        units = common // head_dim
    elif is_attention:
        units = math.gcd(common, full_degree)
        if full_degree > 1:
            warnings.warn(
                "The size of a head is not known, so attention is cut only where torch would cut it at "
                f"degree {full_degree}, and a reduced replica is slower than it need be. Give the attention "
                "module a head_dim attribute, or use outlast.parallel.ColwiseParallel(head_dim=...)",
                stacklevel=1,
            )
    else:
        units = _aligned_units(common, full_degree)
    layers = [(each, Cut(each.dim, units, own)) for each, own in zip(columns, sections, strict=True)]
    stretch = Stretch(name, units, [*layers, (row, Cut(row.dim, units, (row.width,)))], is_attention)
    if head_dim is not None:
        counted = [each for each in _numbers(owners, _HEAD_COUNT) if each[2] * head_dim in widths]
        counted += [each for each in _numbers(owners, _ALL_HEADS_WIDTH) if each[2] in widths]
        stretch.counts = [Count(owner, attribute, value // units) for owner, attribute, value in counted]
    return stretch


def _head_dim(owners: Sequence[nn.Module], width: int) -> int | None:
    sizes = [size for _, name, size in _numbers(owners, _HEAD_SIZE) if name != "all_head_size"]
    counts = [count for _, _, count in _numbers(owners, _HEAD_COUNT) if width % count == 0]
    return sizes[0] if sizes else width // max(counts) if counts else None


def _sections(column: Layer, columns: Sequence[Layer], row_width: int, has_heads: bool) -> tuple[int, ...]:
    width, fused = column.width, column.style.fused
    if fused is None and len(columns) == 1 and width > row_width:
        is_gated = width == 2 * row_width and not has_heads
        fused = 2 if is_gated else (row_width, *[(width - row_width) // 2] * 2)
    elif fused is None:
        is_keys_and_values = has_heads and len(columns) == 2 and column is not _queries(columns, row_width)
        fused = 2 if is_keys_and_values else 1
    sections = (width // max(fused, 1),) * fused if isinstance(fused, int) else tuple(fused)
    if sum(sections) != width or min(sections) < 1:
        raise PlanError(
            f"{column.name} has {width} outputs, which are not projections of {list(sections)}. "
            "Say what it holds with outlast.parallel.ColwiseParallel(fused=...)"
        )
    return sections


def _queries(columns: Sequence[Layer], row_width: int) -> Layer:
    return next((each for each in columns if each.width == row_width), columns[0])


def _aligned_units(width: int, full_degree: int) -> int:
    fitting = (each for each in _ALIGNMENTS if width % each == 0)
    return width // next((each for each in fitting if width // each >= _UNITS_PER_RANK * full_degree), 1)


def _check_ties(stretches: Sequence[Stretch]) -> None:
    seen: dict[int, tuple[Layer, Cut]] = {}
    for layer, cut in (each for stretch in stretches for each in stretch.layers):
        twin, its_cut = seen.setdefault(id(layer.module.weight), (layer, cut))
        if its_cut != cut:
            raise PlanError(
                f"{layer.name} shares its weight with {twin.name}, but the plan cuts the two differently. "
                "Tied embeddings take RowwiseParallel on the embedding and ColwiseParallel on the output "
                "layer"
            )
