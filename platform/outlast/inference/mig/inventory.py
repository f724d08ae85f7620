"""What a node's GPUs look like, as plain records that travel from its agent to the controller and the CLI."""

from dataclasses import dataclass

from outlast.inference.mig.profiles import Profile

MARK_VARIABLE = "OUTLAST_MIG_GPUS"
"""In a node's environment: `all`, or the indices or UUIDs of the GPUs that may be partitioned."""
RESOURCE_PREFIX = "mig-"
"""A node that Ray gives no GPU declares resources such as `mig-1g.10gb` to have its slices used."""

Layouts = dict[str, list[tuple[str, int]]]
"""By a GPU's UUID: the profile and the start of each slice that it should have."""


@dataclass(frozen=True)
class Slice:
    uuid: str
    """Empty for a GPU instance that lacks its compute instance, and so cannot be used."""
    profile: str
    memory: int
    start: int | None = None
    """None where a container may not ask."""
    size: int = 0
    busy: bool = False


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str = ""
    ray_ids: tuple[str, ...] = ()
    """What Ray hands out as whole GPUs and that stand for this one, or for slices of it."""
    is_capable: bool = False
    is_sliced: bool = False
    """In MIG mode, even if it has no slice."""
    is_marked: bool = False
    busy: bool = False
    """Used as a whole."""
    profiles: tuple[Profile, ...] = ()
    slices: tuple[Slice, ...] = ()
    problem: str = ""
    """Why it could not be read or changed."""

    def profile(self, name: str) -> Profile | None:
        return next((profile for profile in self.profiles if profile.name == name), None)


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    fenced: tuple[str, ...] = ()
    """Ray's ids of the GPUs that it has been kept from handing out."""
    problem: str = ""


@dataclass(frozen=True)
class Berth:
    """A slice that is granted to a job, and may be yet to be made."""

    node: str
    gpu: str
    profile: str
    start: int | None = None
    """On a marked GPU. The slice's UUID is looked up, since it is new each time that the slice is made."""
    uuid: str = ""
    """On any other."""


@dataclass(frozen=True)
class NodeSlices:
    """What `platform mig list` shows of one node."""

    node: str
    name: str
    inventory: Inventory
    jobs: dict[str, str]
    """By a slice's UUID."""
