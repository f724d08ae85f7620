"""The JSON Schema of a spec file, for editors. The models' own would reject the short forms people type."""

from typing import Any

Schema = dict[str, Any]


def _of(types: str, description: str, **more: Any) -> Schema:
    return {"description": description, "type": types.split(), **more}


def _choice(description: str, *words: str) -> Schema:
    return {"description": description, "enum": list(words)}


def _count(description: str, least: int = 1) -> Schema:
    return _of("integer", description, minimum=least)


def _duration(description: str) -> Schema:
    return _of("string number", f"{description} Written like 30s, 10m or 1h30m.")


def _section(description: str, keys: dict[str, Schema], short_form: str = "", **more: Any) -> Schema:
    return _of(f"object null {short_form}", description, properties=keys, additionalProperties=False, **more)


def job_schema() -> Schema:
    workers = _section(
        "A number, or a range for an elastic job.",
        {"min": _count("The fewest that it runs with."), "max": _count("The most that it can use.")},
        "integer",
        required=["max"],
        minimum=1,
    )
    resources = {
        "cpu": _of("number", "CPUs. Fractions are allowed.", exclusiveMinimum=0),
        "gpu": _of(
            "integer string", "Whole GPUs. `auto` takes one if the cluster has any.", pattern="^auto$"
        ),
        "memory": _of("string integer", "Such as 16GiB."),
        "mig": _of("string", "A MIG slice, such as 1g.10gb."),
        "gpu_memory": _of("string integer", "The smallest MIG slice with this much memory, such as 8GB."),
    }
    checkpoint = {
        "path": _of("string", "A folder that all nodes share, or a URL such as s3://bucket/runs."),
        "every": _of("string", "A duration such as 10m, or `200 steps`."),
        "keep": _count("How many checkpoints stay."),
        "resume": _of("string boolean", "`latest`, or the path or URL of an earlier run."),
        "load": _of("string", "For inference: a job's name or id, a path or a URL."),
    }
    retry = {
        "max": _count("Retries in a row without progress.", 0),
        "backoff": _duration("The first wait, once failures repeat."),
    }
    schedule = {
        "cron": _of("string", "Minute, hour, day of month, month and day of week."),
        "timezone": _of("string", "Such as Europe/Berlin. The default is UTC."),
        "overlap": _choice("What a firing does while the last run has not ended.", "skip", "allow"),
        "missed": _choice("What becomes of firings while the controller was down.", "once", "skip"),
    }
    batch = {"size": _count("The most requests in one."), "wait": _duration("For more requests.")}
    service = {
        "class": _of("string", "Such as app.py:Model."),
        "batch": _section("Give the class lists of requests.", batch, "integer", required=["size"]),
        "concurrency": _count("Requests at once in each replica of an async class."),
        "port": _count("By default, a free one.", 0),
        "public": _of("boolean", "Take requests without a token."),
        "request_timeout": _duration("For each request."),
        "health_every": _duration("Between health checks."),
    }
    keys = {
        "name": _of("string number", "It starts the job's id.", pattern="^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"),
        "kind": _choice("What the job does.", "training", "inference"),
        "service": _section("A Python class to serve.", service, "string", required=["class"]),
        "run": _of("string array", "The command of one rank."),
        "workdir": _of("string", "The folder that is shipped to the workers, relative to this file."),
        "workers": workers,
        "replicas": workers | {"description": "A service's name for `workers`."},
        "tensor_parallel": _count("Workers in each replica of a sharded model."),
        "spares": _count("Warm workers kept ready to replace lost ones.", 0),
        "resources": _section("What each worker needs.", resources),
        "env": _of("object array null", "Variables for the command."),
        "pip": _of("array string null", "Requirements, or a requirements file in the workdir."),
        "checkpoint": _section("Where and how often state is stored.", checkpoint),
        "retry": _section("How long to keep trying after infrastructure failures.", retry),
        "hang_timeout": _duration("How long ranks wait for one of their own, or `auto`."),
        "priority": _of("integer", "Higher goes first, and takes workers from lower."),
        "schedule": _section("Run by the clock: a cron line in UTC.", schedule, "string", required=["cron"]),
        "timeout": _duration("How long the job may run, not counting time in the queue."),
        "webhook": _of("string", "A URL that is told when the job ends.", pattern="^https?://"),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Outlast job",
        "type": "object",
        "properties": keys,
        "additionalProperties": False,
        "required": ["name"],
        "anyOf": [{"required": ["run"]}, {"required": ["service"]}],
    }
