"""The part of a spec that makes a job a service."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from outlast.spec.section import PositiveSeconds, Seconds, Section


class BatchSpec(Section):
    size: int = Field(ge=1, le=4096, examples=["8"])
    wait: Seconds = Field(default=0.0, le=60, examples=["5ms"])
    """For more requests, once there is one. With none, a batch is what came during the one before it."""

    @classmethod
    def _expand(cls, given: Any) -> Any:
        return given if isinstance(given, Mapping) else {"size": given}


class ServiceSpec(Section):
    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    class_: str = Field(alias="class", max_length=1000, examples=["app.py:Model"])
    batch: BatchSpec | None = Field(default=None, examples=["{size: 8, wait: 5ms}"])
    concurrency: int = Field(default=32, ge=1, le=4096, examples=["32"])
    """Requests at once in each replica of a class whose `__call__` is async."""
    port: int = Field(default=0, ge=0, le=65535, examples=["8000"])
    public: bool = Field(default=False, examples=["true"])
    """Takes requests without a token."""
    request_timeout: PositiveSeconds = Field(default=60.0, examples=["60s"])
    health_every: PositiveSeconds = Field(default=10.0, examples=["10s"])

    @property
    def module(self) -> str:
        """A module's name, or a file in the workdir."""
        return self.class_.rpartition(":")[0]

    @classmethod
    def _expand(cls, given: Any) -> Any:
        return {"class": given} if isinstance(given, str) else given

    @field_validator("class_")
    @classmethod
    def _read_class(cls, given: str) -> str:
        module, _, name = given.strip().rpartition(":" if ":" in given else ".")
        is_module = all(part.isidentifier() for part in module.split("."))
        if name == "py" or not name.isidentifier() or not (is_module or re.fullmatch(r"[^:\0]+\.py", module)):
            raise ValueError(
                f"{given[:80]!r} does not name a class. Write its file or module and then its name, as in "
                "`app.py:Model`, with no space after the colon."
            )
        return f"{module}:{name}"
