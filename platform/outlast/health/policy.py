"""The operator's settings, from `fleet.yaml`. Without that file the defaults hold."""

from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from outlast.health.records import Remedy
from outlast.spec.document import read_document
from outlast.spec.errors import Problem, SpecError
from outlast.spec.quantities import parse_duration

_MOST_BYTES = 2**20

Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
Share = Annotated[
    float,
    BeforeValidator(lambda text: float(text[:-1]) / 100 if str(text).endswith("%") else text),
    Field(gt=0, le=1),
]
FigureName = Literal[
    "matmul_tflops",
    "transfer_gbps",
    "all_reduce_gbps",
    "all_gather_gbps",
    "all_to_all_gbps",
    "network_gbps",
    "gpu_count",
    "pcie_lanes",
    "nvlinks",
    "rdma_ports",
    "rdma_gigabits",
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Tolerance(Section):
    """How long a node that does not pass stays on each rung."""

    cordon: Seconds = 600.0
    drain: Seconds = 900.0
    reset: Seconds = 1500.0
    reboot: Seconds = 1500.0
    replace: Seconds = 1500.0


class Commands(Section):
    reset: str | None = None
    reboot: str | None = None
    replace: str | None = None


class Policy(Section):
    stale_after: Seconds = 86400.0
    idle_test_every: Seconds = 3600.0
    retest_after: Seconds = 300.0
    deadline: Seconds | None = None
    tolerance: Tolerance = Tolerance()
    repair: Commands = Commands()
    kubernetes: bool = False
    budget: Share = 0.2
    breaker: Share = 0.5
    floors: dict[str, dict[FigureName, Annotated[float, Field(ge=0)]]] = {}

    def deadline_for(self, *, gpus: bool) -> float:
        return self.deadline or (120.0 if gpus else 30.0)

    def tolerance_of(self, rung: Remedy) -> float:
        return getattr(self.tolerance, rung.name.lower())

    def command_for(self, rung: Remedy) -> str | None:
        return getattr(self.repair, rung.name.lower())

    def floors_for(self, hardware: str) -> dict[str, float]:
        """Keys are parts of the hardware's name, and the longer one wins."""
        keys = [key for key in self.floors if key == "any" or key.lower() in hardware.lower()]
        keys.sort(key=lambda key: (key != "any", len(key)))
        return {name: floor for key in keys for name, floor in self.floors[key].items()}


Model = TypeVar("Model", bound=BaseModel)


def load_file(model: type[Model], path: Path) -> Model:
    """Raises `SpecError`, which names the file, the line and the key."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise SpecError([Problem("", "is over the limit of 1 MiB.")])
        document = read_document(data.decode("utf-8-sig"))
    except OSError as error:
        raise SpecError([Problem("", f"cannot be read: {error.strerror}.")], path) from None
    except UnicodeDecodeError:
        raise SpecError([Problem("", "is not UTF-8. Save it as that.")], path) from None
    except SpecError as error:
        raise SpecError(error.problems, path) from None
    content = document.content or {}
    if isinstance(content, dict):  # A section whose lines are all commented out.
        content = {key: value for key, value in content.items() if value is not None}
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            keys = tuple(str(key) for key in problem["loc"] if key != "[key]")
            message = "is not a known key." if problem["type"] == "extra_forbidden" else problem["msg"]
            problems.append(
                Problem(".".join(keys), message.removeprefix("Value error, "), document.line_of(keys))
            )
        raise SpecError(problems, path) from None


def load_policy(path: Path) -> Policy:
    return load_file(Policy, path) if path.exists() else Policy()
