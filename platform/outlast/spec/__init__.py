"""Job specs: reading them, checking them, and shipping the code that they name."""

from outlast.spec.errors import SpecError
from outlast.spec.models import JobSpec

__all__ = ["JobSpec", "SpecError"]
