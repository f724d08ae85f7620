from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from outlast.spec.loading import _KEYS
from outlast.spec.schema import job_schema

VALIDATOR = Draft7Validator(job_schema())


def test_it_has_every_key_of_the_spec_and_takes_each_ones_example():
    def keys(schema, prefix=""):
        for name, part in schema.get("properties", {}).items():
            yield prefix + name, part
            yield from keys(part, f"{prefix}{name}.")

    Draft7Validator.check_schema(job_schema())
    parts = {key: part for key, part in keys(job_schema()) if not key.startswith("replicas")}
    assert parts.keys() == {key.removesuffix("_") for key in _KEYS}
    for key, field in _KEYS.items():
        assert Draft7Validator(parts[key.removesuffix("_")]).is_valid(yaml.safe_load(field.examples[0])), key


def test_it_takes_the_shipped_specs():
    specs = list((Path(__file__).parents[2] / "jobs").glob("*/*.yaml"))
    assert specs and all(VALIDATOR.is_valid(yaml.safe_load(spec.read_text())) for spec in specs)


@pytest.mark.parametrize(
    "line", ["wokers: 2", "workers: 0", "checkpoint: {evry: 5m}", "resources: {gpu: half}"]
)
def test_it_marks_mistakes(line):
    assert not VALIDATOR.is_valid(yaml.safe_load(f"name: x\nrun: y\n{line}"))
