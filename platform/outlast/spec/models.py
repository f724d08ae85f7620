"""The job spec. Each model takes the loose forms that people type, and also its own JSON."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from outlast.inference.mig.profiles import parse_profile_name
from outlast.spec.command import format_workers, parse_command
from outlast.spec.environment import parse_env, parse_requirements
from outlast.spec.errors import InvalidKey
from outlast.spec.quantities import parse_duration, parse_size
from outlast.spec.schedule import ScheduleSpec
from outlast.spec.section import PositiveSeconds, Seconds, Section, Webhook
from outlast.spec.service import ServiceSpec

MAX_WORKERS = 100_000
MAX_NAME_CHARACTERS = 63


def _is_word(value: object, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


def _absolute(value: object, info: ValidationInfo) -> str:
    """A local path, taken from the spec file's folder or, without a file, from the current one."""
    if not isinstance(value, str | os.PathLike) or not (text := os.fspath(value).strip()) or "\0" in text:
        raise ValueError("must be one path, such as `../runs`.")
    if re.search(r"\$[{A-Za-z_]", text) and not os.path.exists(text):
        raise ValueError(f"variables are not expanded in {text!r}. Write the path out; `~` is understood.")
    return os.path.abspath(os.path.join((info.context or {}).get("folder", ""), os.path.expanduser(text)))


def _path_or_url(value: object, info: ValidationInfo) -> str:
    if isinstance(value, str) and (url := re.match(r"([A-Za-z][\w+]*):([/:].*)", value.strip())):
        if not re.match(r"(:\w+:)*//.*[^/]", url[2]) or "\0" in value:
            raise ValueError(f"{value!r} is not a whole URL. Write one like `s3://bucket/folder`.")
        return url[0].rstrip("/")
    return _absolute(value, info)


class Workers(Section):
    min: int = Field(ge=1, le=MAX_WORKERS, examples=["2"])
    max: int = Field(ge=1, le=MAX_WORKERS, examples=["8"])

    @classmethod
    def _expand(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {"min": 1, **given}
        text = str(given).strip()
        if not re.fullmatch(r"\d{1,6}(\.0*)?", text) or not 1 <= float(text) <= MAX_WORKERS:
            raise ValueError(
                f"must be a number from 1 to {MAX_WORKERS:,} or a range, not {given!r}. "
                "Write `workers: 4` or `workers: {min: 2, max: 8}`."
            )
        return {"min": int(float(text)), "max": int(float(text))}

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min > self.max:
            raise InvalidKey(
                "min",
                f"{self.min} is above max, {self.max}. Lower min to {self.max} or raise max to {self.min}.",
            )
        return self


class Resources(Section):
    """What each worker needs."""

    cpu: float = Field(default=1.0, ge=0.001, examples=["4"])
    gpu: int | Literal["auto"] = Field(default=0, examples=["1"])
    memory: Annotated[int, BeforeValidator(parse_size)] | None = Field(default=None, examples=["16GiB"])
    """In bytes."""
    mig: Annotated[str, BeforeValidator(parse_profile_name)] | None = Field(
        default=None, examples=["1g.10gb"]
    )
    gpu_memory: Annotated[int, BeforeValidator(parse_size)] | None = Field(default=None, examples=["8GB"])
    """In bytes. The worker gets the smallest MIG slice that has them."""

    @property
    def asks_for_slice(self) -> bool:
        return bool(self.mig or self.gpu_memory)

    @model_validator(mode="after")
    def _ask_for_one_device(self) -> Self:
        if self.mig and self.gpu_memory:
            raise InvalidKey("gpu_memory", "chooses a slice, and so does `mig`. Keep one of the two.")
        if self.asks_for_slice and self.gpu not in (0, "auto"):
            key = "mig" if self.mig else "gpu_memory"
            raise InvalidKey("gpu", f"asks for whole GPUs, and `{key}` for a slice. Keep one of the two.")
        return self

    @field_validator("gpu", mode="before")
    @classmethod
    def _read_gpu(cls, given: object) -> object:
        if _is_word(given, "auto"):
            return "auto"
        if not re.fullmatch(r"\d{1,4}(\.0*)?", str(given).strip()):
            raise ValueError(f"must be a whole number of GPUs for each worker, or `auto`, not {given!r}.")
        return int(float(str(given)))


class Interval(Section):
    """So much time or so many steps; exactly one of the two is set."""

    every_seconds: float | None = Field(default=None, gt=0)
    every_steps: int | None = Field(default=None, gt=0)

    @classmethod
    def _expand(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and len(given) == 1 and given.keys() <= cls.model_fields.keys():
            return given
        text = str(given).strip().lower()
        if re.fullmatch(r"[\d.]+", text):
            raise ValueError(f"{text} could be steps or seconds. Write `{text} steps` or `{text}s`.")
        if steps := re.fullmatch(r"(\d{1,15}|\d{1,3}(?:[,_]\d{3}){1,4})\s*steps?", text):
            if count := int(re.sub("[,_]", "", steps[1])):
                return {"every_steps": count}
        else:
            with suppress(ValueError):
                if seconds := parse_duration(given):
                    return {"every_seconds": seconds}
        raise ValueError(
            f"{given!r} is not a time or a number of steps above zero. Write `10m` or `200 steps`."
        )


class CheckpointSpec(Section):
    path: str | None = Field(default=None, examples=["s3://bucket/runs"])
    """An absolute path or a URL; None for the cluster's own folder."""
    every: Interval = Field(default="10m", validate_default=True, examples=["10m"])
    keep: int = Field(default=3, ge=1, examples=["3"])
    resume: str | None = Field(default=None, examples=["latest"])
    """`latest`, an absolute path or a URL."""
    load: str | None = Field(default=None, examples=["gpt"])
    """For inference: a job's name or id, an absolute path or a URL."""

    @field_validator("load", mode="before")
    @classmethod
    def _read_load(cls, given: object, info: ValidationInfo) -> str:
        is_job = isinstance(given, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", given.strip(), re.ASCII)
        return str(given).strip() if is_job else _path_or_url(given, info)

    @field_validator("path", mode="before")
    @classmethod
    def _read_path(cls, given: object, info: ValidationInfo) -> str:
        return _path_or_url(given, info)

    @field_validator("resume", mode="before")
    @classmethod
    def _read_resume(cls, given: object, info: ValidationInfo) -> str | None:
        word = str(given).strip().lower()
        if word in ("true", "yes", "on", "auto", "last"):
            raise ValueError(f"{given!r} does not say which run. Write `resume: latest`, or that run's path.")
        if word in ("false", "no", "off", "none"):
            return None
        return "latest" if word == "latest" else _path_or_url(given, info)


class RetrySpec(Section):
    max: int = Field(default=20, ge=0, examples=["20"])
    backoff: Seconds = Field(default=5.0, examples=["5s"])


class JobSpec(Section):
    """A job. See docs/spec.md for each key."""

    name: str = Field(examples=["my-job"])
    kind: Literal["training", "inference"] = Field(default="training", examples=["inference"])
    service: ServiceSpec | None = Field(default=None, examples=["{class: 'app:Model'}"])
    run: str | list[str] = Field(examples=["python train.py"])
    """Empty for a service."""
    workdir: Path = Field(default=".", validate_default=True, examples=["."])
    workers: Workers = Field(default=None, validate_default=True, examples=["{min: 2, max: 8}"])
    tensor_parallel: int = Field(default=1, ge=1, le=MAX_WORKERS, examples=["4"])
    spares: int = Field(default=0, ge=0, le=MAX_WORKERS, examples=["1"])
    resources: Resources = Field(default_factory=Resources, examples=["{cpu: 4, gpu: 1}"])
    env: dict[str, str] = Field(default={}, validate_default=True, repr=False, examples=["{NAME: value}"])
    """Includes the `VAR=value` words that lead `run`."""
    pip: list[str] = Field(default=[], examples=["[transformers]"])
    checkpoint: CheckpointSpec = Field(
        default_factory=CheckpointSpec, examples=["{path: ./runs, every: 10m}"]
    )
    retry: RetrySpec = Field(default_factory=RetrySpec, examples=["{max: 20, backoff: 5s}"])
    hang_timeout: float | Literal["auto"] = Field(default="auto", examples=["10m"])
    priority: int = Field(default=0, ge=-(10**9), le=10**9, examples=["10"])
    schedule: ScheduleSpec | None = Field(default=None, examples=['"0 2 * * *"'])
    timeout: PositiveSeconds | None = Field(default=None, examples=["12h"])
    webhook: Webhook | None = Field(default=None, repr=False, examples=["https://example.com/hook"])

    @property
    def argv(self) -> list[str]:
        """The command of one rank, to be run in `workdir` with `env` set."""
        return parse_command(self.run).argv if self.run else []

    @classmethod
    def _expand(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or "service" not in given:
            return given
        spec = {"kind": "inference", "run": "", **given}
        if "replicas" in spec and "workers" not in spec:
            spec["workers"] = spec.pop("replicas")
        return spec

    @field_validator("service")
    @classmethod
    def _serve_only_for_inference(cls, service: ServiceSpec, info: ValidationInfo) -> ServiceSpec:
        if info.data.get("kind") == "training":
            raise ValueError("belongs to an inference job. Write `kind: inference`.")
        return service

    @field_validator("tensor_parallel", "spares", "schedule")
    @classmethod
    def _suit_a_service(cls, given: object, info: ValidationInfo) -> object:
        field = str(info.field_name)
        if info.data.get("service") and given != cls.model_fields[field].default:
            raise ValueError("is not for a service, whose replicas each serve on their own. Remove it.")
        return given

    @field_validator("resources")
    @classmethod
    def _keep_training_off_slices(cls, resources: Resources, info: ValidationInfo) -> Resources:
        workers, is_training = info.data.get("workers"), info.data.get("kind") == "training"
        if resources.asks_for_slice and is_training and workers and workers.max > 1:
            raise InvalidKey(
                "mig" if resources.mig else "gpu_memory",
                f"asks for MIG slices, on which {workers.max} workers cannot train together: NCCL does not "
                "run on them. Write `gpu: 1` instead, or `workers: 1`, or `kind: inference`.",
            )
        return resources

    @field_validator("checkpoint")
    @classmethod
    def _load_only_for_inference(cls, checkpoint: CheckpointSpec, info: ValidationInfo) -> CheckpointSpec:
        if checkpoint.load and info.data.get("kind") == "training":
            raise InvalidKey("load", "is for `kind: inference`. To train on from a checkpoint, use `resume`.")
        if checkpoint.resume and (checkpoint.load or info.data.get("service")):
            raise InvalidKey("resume", "continues a run. To give this job a model, use `load` alone.")
        return checkpoint

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        safe = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).lstrip("._-")[:MAX_NAME_CHARACTERS]
        if not name or name != safe:
            raise ValueError(
                f"must be 1 to {MAX_NAME_CHARACTERS} letters, digits, dots, dashes and underscores, starting "
                f"with a letter or a digit. Write `name: {safe.rstrip('-') or 'my-job'}`."
            )
        return name

    @field_validator("run", mode="before")
    @classmethod
    def _read_run(cls, given: object, info: ValidationInfo) -> str | list[str]:
        # A service that is missing here has failed its own checks.
        if given == "" and info.data.get("service", True):
            return ""
        if info.data.get("service"):
            raise ValueError("is a command, and `service` a class to serve. Keep one of the two.")
        run: str | list[str]
        if isinstance(given, str):
            run = given.strip()
        elif isinstance(given, list | tuple) and all(
            isinstance(word, str | int | float | Path) for word in given
        ):
            run = [str(word) for word in given]
        else:
            raise ValueError("must be a command or a list of its words. If it holds `: `, put it in quotes.")
        parse_command(run)
        return run

    @field_validator("workdir", mode="before")
    @classmethod
    def _read_workdir(cls, given: object, info: ValidationInfo) -> str:
        return _absolute(given, info)

    @field_validator("workers", mode="before")
    @classmethod
    def _count_workers(cls, given: object, info: ValidationInfo) -> object:
        torchrun = parse_command(info.data["run"]).torchrun if info.data.get("run") else None
        if given is not None or torchrun is None:
            return 1 if given is None else given
        if torchrun.workers is None:
            raise ValueError(
                "torchrun's --nproc-per-node and --nnodes give no definite number of ranks here. "
                "Add the number, as in `workers: 8`."
            )
        return dict(zip(("min", "max"), torchrun.workers, strict=True))

    @field_validator("workers")
    @classmethod
    def _agree_with_torchrun(cls, workers: Workers, info: ValidationInfo) -> Workers:
        command = parse_command(info.data["run"]) if info.data.get("run") else None
        if (
            command
            and command.torchrun
            and command.torchrun.workers
            and "nproc_per_node" in command.torchrun.options
        ):
            fewest, most = command.torchrun.workers
            if not workers.min <= fewest <= most <= workers.max:
                raise ValueError(
                    f"is {format_workers(workers.min, workers.max)}, but torchrun under `run` asks for "
                    f"{format_workers(fewest, most)}. Write `workers: {format_workers(fewest, most)}`, "
                    f"or `run: {shlex.join(command.argv)}`."
                )
        return workers

    @field_validator("tensor_parallel")
    @classmethod
    def _fit_a_replica(cls, degree: int, info: ValidationInfo) -> int:
        if "workers" in info.data and degree > (most := info.data["workers"].max):
            raise ValueError(
                f"is {degree}, but the job has at most {most} worker{'s' * (most != 1)}. "
                f"Write `workers: {{min: {degree - 1}, max: {degree}}}` or more."
            )
        return degree

    @field_validator("env", mode="before")
    @classmethod
    def _read_env(cls, given: object, info: ValidationInfo) -> dict[str, str]:
        return parse_env(given) | (parse_command(info.data["run"]).env if info.data.get("run") else {})

    @field_validator("pip", mode="before")
    @classmethod
    def _read_pip(cls, given: object, info: ValidationInfo) -> list[str]:
        return parse_requirements(given, info.data.get("workdir", Path()))

    @field_validator("hang_timeout", mode="before")
    @classmethod
    def _read_hang_timeout(cls, given: object) -> object:
        if _is_word(given, "auto"):
            return "auto"
        with suppress(ValueError):
            if seconds := parse_duration(given):
                return seconds
        raise ValueError(f"{given!r} is not a duration above zero. Write one like `10m`, or `auto`.")
