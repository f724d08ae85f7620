"""How nodes differ from one another and from a saved recipe, in their software and their speed."""

from collections import Counter
from collections.abc import Mapping
from statistics import median_high
from typing import Annotated

from pydantic import Field

from outlast.health.records import Check, Preflight, Status
from outlast.spec.section import Section

RECIPE_VERSION = 1
RATE_SHARE = 0.95
_RATE = "matmul_tflops"
_MOST_NAMED = 8


class Recipe(Section):
    """A set-up that is known to be good. What it leaves out is not compared, except for NCCL's settings."""

    version: Annotated[int, Field(ge=1, le=RECIPE_VERSION)] = RECIPE_VERSION
    software: dict[str, str] = Field(default_factory=dict)
    matmul_tflops: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """By hardware."""


def _peers(nodes: Mapping[str, Preflight]) -> dict[str, dict[str, Preflight]]:
    groups: dict[str, dict[str, Preflight]] = {}
    for name, node in nodes.items():
        groups.setdefault(node.hardware, {})[name] = node
    return groups


def _usual_software(nodes: Mapping[str, Preflight]) -> dict[str, str]:
    keys = sorted({key for node in nodes.values() for key in node.software})
    usual = {
        key: Counter(node.software.get(key, "") for node in nodes.values()).most_common(1)[0][0]
        for key in keys
    }
    return {key: value for key, value in usual.items() if value}


def _usual_rates(nodes: Mapping[str, Preflight], least: int) -> dict[str, float]:
    rates = {
        hardware: [node.figures[_RATE].value for node in group.values() if _RATE in node.figures]
        for hardware, group in _peers(nodes).items()
    }
    return {hardware: median_high(values) for hardware, values in rates.items() if len(values) >= least}


def recipe_of(nodes: Mapping[str, Preflight]) -> Recipe:
    return Recipe(software=_usual_software(_trainers(nodes)), matmul_tflops=_usual_rates(nodes, 1))


def _trainers(nodes: Mapping[str, Preflight]) -> Mapping[str, Preflight]:
    """A recipe is for the GPU nodes, if there are any."""
    return {name: node for name, node in nodes.items() if node.gpus} or nodes


def _differences(name: str, node: Preflight, wanted: Mapping[str, str], keys: set[str]) -> list[str]:
    return [
        f"{name} has {key} {node.software.get(key, 'unset')}, not {wanted.get(key, 'unset')}."
        for key in sorted(keys)
        if node.software.get(key) != wanted.get(key)
    ]


def _check(name: str, findings: list[str], otherwise: str, cost: str, fix: str) -> Check:
    if not findings:
        return Check(name, Status.PASS, otherwise)
    more = [f"And {len(findings) - _MOST_NAMED} more."] if len(findings) > _MOST_NAMED else []
    return Check(name, Status.WARN, " ".join(findings[:_MOST_NAMED] + more), cost=cost, fix=fix)


def across_fleet(nodes: Mapping[str, Preflight]) -> Check:
    if not (groups := [group for group in _peers(nodes).values() if len(group) > 1]):
        return Check(
            "fleet_drift", Status.SKIPPED, "There are no two nodes with the same hardware to compare."
        )
    findings = []
    for group in groups:
        usual = _usual_software(group)
        for name, node in group.items():
            findings += _differences(name, node, usual, {*usual, *node.software})
    return _check(
        "fleet_drift",
        findings,
        "Nodes with the same hardware have the same software.",
        "Mixed versions can hang a collective, and one node's setting slows the whole job.",
        "Give these nodes the image and the settings of the others.",
    )


def against_recipe(nodes: Mapping[str, Preflight], recipe: Recipe | None) -> Check:
    if recipe is None:
        return Check(
            "recipe", Status.SKIPPED, "There is no recipe. Save one with `platform doctor --save-recipe`."
        )
    findings = []
    for name, node in _trainers(nodes).items():
        keys = {*recipe.software, *(key for key in node.software if key.startswith("NCCL_"))}
        findings += _differences(name, node, recipe.software, keys)
    return _check(
        "recipe",
        findings,
        "The software is that of the recipe.",
        "The speed that was measured with the recipe may no longer hold.",
        "Restore these, or save a new recipe if the change was meant.",
    )


def rates(nodes: Mapping[str, Preflight], recipe: Recipe | None) -> Check:
    references = _usual_rates(nodes, 2) | (recipe.matmul_tflops if recipe else {})
    rated = {
        name: node for name, node in nodes.items() if _RATE in node.figures and node.hardware in references
    }
    if not rated:
        return Check("reference_rate", Status.SKIPPED, "There is no recipe or peer to give a reference rate.")
    findings = [
        f"{name} reaches {node.figures[_RATE].value / references[node.hardware]:.0%} "
        f"of {references[node.hardware]:.3g} TFLOP/s."
        for name, node in rated.items()
        if node.figures[_RATE].is_surely_below(RATE_SHARE * references[node.hardware])
    ]
    return _check(
        "reference_rate",
        findings,
        f"No node is under {RATE_SHARE:.0%} of the reference rate.",
        "A job runs at the pace of its slowest node.",
        "Measure again with `platform node check`. If it lasts, look at cooling, clocks and the power limit.",
    )
