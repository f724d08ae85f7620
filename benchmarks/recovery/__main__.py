"""`python benchmarks/recovery`: what a fault costs under Outlast, torchrun, Ray Train and torchft."""

import argparse
import json
import os
import shutil
import signal
import site
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from importlib.metadata import version
from pathlib import Path

from rich.console import Console
from rich.table import Table, box
from scenarios import AFTERMATH_SECONDS, SCENARIOS, Bench, Sample
from systems import SYSTEMS, System

HERE = Path(__file__).parent
ON_THIS_MACHINE_ONLY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
LEGEND = f"""\
Each cell is a median, with its range. A fault's row runs from the fault to the first step beyond the furthest
one before it, and so includes one step. "Lost in all" is how far the job is behind an undisturbed one
{AFTERMATH_SECONDS:g} s after that step or, for a killed worker, that long after it is back at full size."""


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(prog="python benchmarks/recovery", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--seconds-each",
        type=float,
        default=20,
        help="a scenario is not repeated after so long on one system",
    )
    parser.add_argument("--pad", type=float, default=0.075, help="seconds of sleep in a padded step")
    parser.add_argument(
        "--output", type=Path, default=Path("build/recovery"), help="for the JSON and the plot"
    )
    parser.add_argument(
        "--peers",
        type=Path,
        default=cache / "outlast/benchmark-peers",
        help="where to install requirements.txt",
    )
    return parser.parse_args()


def install_peers(folder: Path) -> Path:
    """An environment that sees this one's packages, but may pin its own. Returns its interpreter."""
    python, installed = folder / "bin/python", folder / "installed.txt"
    wanted = f"# For {sys.executable}\n{(HERE / 'requirements.txt').read_text()}"
    if not installed.exists() or installed.read_text() != wanted:
        print(f"Installing the other systems into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, symlinks=True)
        (packages,) = folder.glob(f"lib/python3.{sys.version_info.minor}/site-packages")
        (packages / "project.pth").write_text(
            f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n"
        )
        pip = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*pip, "-r", HERE / "requirements.txt"], check=True)
        installed.write_text(wanted)
    return python


class Results:
    def __init__(self) -> None:
        self.rows: dict[str, dict] = {}
        self.failures: list[str] = []
        self.machine = f"{len(os.sched_getaffinity(0))} cores, torch {version('torch')}, Ray {version('ray')}"

    def add(self, system: str, sample: Sample) -> None:
        column = sample.column or system
        row = self.rows.setdefault(sample.row, {"unit": sample.unit, "samples": {}})
        row["samples"].setdefault(column, []).append(sample.value)
        print(f"{column}: {sample.row}: {sample.value:.3f} {sample.unit}", file=sys.stderr)

    def fail(self, what: str, error: Exception) -> None:
        self.failures.append(f"{what}: {type(error).__name__}: {error}")
        print(self.failures[-1], file=sys.stderr)

    def table(self) -> Table:
        columns = [name for name in SYSTEMS if any(name in row["samples"] for row in self.rows.values())]
        table = Table(self.machine, *columns, box=box.MARKDOWN)
        for name, row in self.rows.items():
            digits = {"s": 2, "MB PSS": 0}.get(row["unit"], 1)
            cells = (summarize(row["samples"].get(column, []), digits) for column in columns)
            table.add_row(f"{name} ({row['unit']})", *cells)
        return table


def summarize(values: list[float], digits: int) -> str:
    if not values:
        return ""
    median, least, most = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return median if len(values) == 1 else f"{median} ({least} to {most}, n={len(values)})"


def measure(system: System, folder: Path, arguments: argparse.Namespace, results: Results) -> None:
    chosen = [
        name for name in SCENARIOS if name in arguments.scenarios and SCENARIOS[name].applies_to(system)
    ]
    if not chosen:
        return
    bench = Bench(system, folder, arguments.pad)
    with system.cluster():
        try:
            for name in chosen:
                deadline = time.monotonic() + arguments.seconds_each
                for _ in range(arguments.repeats):
                    try:
                        for sample in SCENARIOS[name].measure(bench):
                            results.add(system.name, sample)
                    except Exception as error:
                        results.fail(f"{system.name}, {name}", error)
                        bench.stop()
                    if time.monotonic() > deadline:
                        break
        finally:
            bench.stop()


def main() -> int:
    arguments = parse_arguments()
    peers = install_peers(arguments.peers.absolute())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.update(ON_THIS_MACHINE_ONLY)
    for variable in ("PLATFORM_ADDRESS", "PLATFORM_TOKEN", "RAY_ADDRESS"):
        os.environ.pop(variable, None)

    results, scratch, started = Results(), Path(tempfile.mkdtemp(prefix="recovery-")), time.monotonic()
    for name in dict.fromkeys(arguments.systems):
        (scratch / name).mkdir()
        try:
            measure(SYSTEMS[name](scratch / name, peers), scratch / name, arguments, results)
        except Exception as error:
            results.fail(name, error)

    Console(width=200).print(results.table())
    print(LEGEND)
    arguments.output.mkdir(parents=True, exist_ok=True)
    data, picture = arguments.output / "results.json", arguments.output / "recovery.png"
    data.write_text(json.dumps(vars(results), indent=1))
    if any(row["unit"] == "s" for row in results.rows.values()):
        subprocess.run([peers, HERE / "plot.py", data, picture], check=True)
    print(f"\nTook {(time.monotonic() - started) / 60:.1f} minutes. Results are in {arguments.output}.")
    if results.failures:
        print(f"These trials failed, and their logs are in {scratch}:", *results.failures, sep="\n  ")
        return 1
    shutil.rmtree(scratch)
    return 0


if __name__ == "__main__":
    sys.exit(main())
