"""`platform schema`."""

from outlast.cli.output import AsJson, print_json


def schema(as_json: AsJson = False) -> None:
    """Print the JSON Schema of a job spec, for editors."""
    from outlast.spec.schema import job_schema

    print_json(job_schema())
