"""Job specs: reading them, checking them, and shipping the code that they name."""

from outlast.spec.archive import pack_workdir, unpack_workdir
from outlast.spec.checks import check_spec
from outlast.spec.errors import SpecError
from outlast.spec.loading import load_spec
from outlast.spec.models import JobSpec

__all__ = ["JobSpec", "SpecError", "check_spec", "load_spec", "pack_workdir", "unpack_workdir"]
