"""The shapes into which a GPU can be cut, and which of them fit together."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

_NAME = re.compile(r"([12347])g\.[1-9]\d{0,2}gb([+-]me(\.all)?|\+gfx)?")


@dataclass(frozen=True)
class Profile:
    name: str
    compute: int
    size: int
    """In memory slices, which placements are counted in."""
    memory: int
    """The bytes that a process can use, which are fewer than the name says."""
    starts: tuple[int, ...]
    most: int
    """On one GPU."""


class Placement(NamedTuple):
    profile: Profile
    start: int

    @property
    def cells(self) -> int:
        """A bit for each memory slice that it covers."""
        return ((1 << self.profile.size) - 1) << self.start


def is_plain(name: str) -> bool:
    """Not a variant for video or graphics, which only those who ask for it by name should get."""
    return name.endswith("gb")


def least_memory(name: str) -> int:
    """The bytes that a profile offers on any GPU, for when there is none to ask yet."""
    named = re.search(r"(\d+)gb", name)
    return int(0.88 * 10**9 * int(named[1])) if named else 0


def parse_profile_name(given: object) -> str:
    """Also as nvidia-smi and Kubernetes write it. Whether a GPU offers it is for that GPU to say."""
    name = re.sub(r"^(nvidia\.com/)?mig[- ]", "", str(given).strip().lower()).replace("gb.me", "gb+me")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{str(given)[:40]!r} is not a MIG profile. Write one like `1g.10gb` or `3g.40gb`: "
            "1, 2, 3, 4 or 7 sevenths of the compute, then the memory."
        )
    return name


def openings(profile: Profile, layout: Sequence[Placement]) -> Iterator[Placement]:
    """Where one more of `profile` can go."""
    if sum(placed.profile == profile for placed in layout) < profile.most:
        taken = reduce(or_, (placed.cells for placed in layout), 0)
        candidates = (Placement(profile, start) for start in profile.starts)
        yield from (candidate for candidate in candidates if not candidate.cells & taken)


def room_left(layout: Sequence[Placement], profiles: Iterable[Profile]) -> tuple[int, ...]:
    """Greater for a layout that leaves places for larger slices."""
    largest_first = sorted(profiles, key=lambda profile: (-profile.size, -profile.compute))
    return tuple(len(list(openings(each, layout))) for each in largest_first if is_plain(each.name))


def smallest_holding(memory: int, profiles: Iterable[Profile]) -> Profile | None:
    enough = (each for each in profiles if each.memory >= memory and is_plain(each.name))
    return min(enough, key=lambda profile: (profile.size, profile.compute), default=None)


@dataclass(frozen=True)
class Model:
    """A GPU as NVIDIA's documents describe it, for planning where there is no driver to ask."""

    name: str
    profiles: tuple[Profile, ...]


def _model(name: str, *eighth_quarter_half_whole: tuple[int, float]) -> Model:
    """Each pair is the gigabytes in a profile's name, and the GiB that it offers."""
    memory = dict(zip((1, 2, 4, 8), eighth_quarter_half_whole, strict=True))

    def profile(compute: int, size: int, starts: Iterable[int], most: int, variant: str = "") -> Profile:
        named, usable = memory[size]
        return Profile(
            f"{compute}g.{named}gb{variant}", compute, size, int(usable * 2**30), tuple(starts), most
        )

    return Model(
        name,
        (
            profile(1, 1, range(7), 7),
            profile(1, 1, range(7), 1, "+me"),
            profile(1, 2, (0, 2, 4, 6), 4),
            profile(2, 2, (0, 2, 4), 3),
            profile(3, 4, (0, 4), 2),
            profile(4, 4, (0,), 1),
            profile(7, 8, (0,), 1),
        ),
    )


MODELS = (
    _model("A100-40GB", (5, 4.75), (10, 9.625), (20, 19.5), (40, 39.25)),
    _model("A100-80GB", (10, 9.5), (20, 19.5), (40, 39.25), (80, 78.75)),
    _model("H100-80GB", (10, 9.75), (20, 19.625), (40, 39.375), (80, 79.125)),
    _model("H200-141GB", (18, 16.0), (35, 32.25), (71, 69.5), (141, 139.75)),
    _model("B200-180GB", (23, 20.5), (45, 44.25), (90, 89.0), (180, 178.25)),
)


def models_called(name: str) -> list[Model]:
    """Those that `H100`, `a100-80gb` or the driver's `NVIDIA A100-SXM4-40GB` can stand for."""
    words = re.findall(r"[A-Z0-9]+", name.upper())
    sizes = [word for word in words if re.fullmatch(r"\d+GB", word)]
    if "NVL" in words and "H100" in words:
        return []  # It has 94 GB, and so other profiles.
    parts = {model: model.name.split("-") for model in MODELS}
    return [model for model, (chip, size) in parts.items() if chip in words and sizes in ([], [size])]
