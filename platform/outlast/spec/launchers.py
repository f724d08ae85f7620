"""Recognises commands that would start ranks of their own, and works out what one rank would run."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from outlast.spec.shell import Word

_LAUNCHER_PROGRAMS = {"torchrun", "deepspeed", "accelerate-launch", "horovodrun", "mpirun", "mpiexec", "srun"}
_LAUNCHER_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate launch",
    "deepspeed.launcher.runner": "deepspeed",
}
_WRAPPERS = {
    *("env", "exec", "time", "timeout", "nohup", "nice", "setsid", "stdbuf", "sudo", "numactl", "taskset"),
    *("uv", "poetry", "pixi", "pipenv", "pdm", "conda", "mamba", "micromamba"),
    *("if", "then", "else", "do", "while", "until", "!", "{"),
}
_PACKAGE_COMMANDS = {"install", "uninstall", "add", "remove", "pip"}
_TORCHRUN_SWITCHES = {
    *("standalone", "m", "module", "no_python", "run_path", "use_env", "virtual_local_rank"),
}
_TORCHRUN_OPTIONS = {
    *("nnodes", "nproc_per_node", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "max_restarts"),
    *(
        "monitor_interval",
        "start_method",
        "event_log_handler",
        "role",
        "log_dir",
        "r",
        "redirects",
        "t",
        "tee",
    ),
    *(
        "local_ranks_filter",
        "duplicate_stdout_filters",
        "duplicate_stderr_filters",
        "node_rank",
        "master_addr",
    ),
    *("master_port", "local_addr", "logs_specs", "numa_binding", "signals_to_handle", "shutdown_timeout"),
}
_COUNT_OPTIONS = ("num_processes", "num_gpus", "np", "n", "ntasks")


@dataclass(frozen=True)
class Launch:
    """One launcher's command line, taken apart."""

    launcher: str
    words: list[Word]
    """From the launcher's name to just before the script."""
    interpreter: list[str]
    """What runs the script in the launcher's place."""
    script: list[Word]
    """The script and its arguments; empty when none was found."""
    options: dict[str, str]

    @property
    def is_torchrun(self) -> bool:
        # The older launcher passes `--local-rank` to the script, unless told to use the environment.
        return self.launcher == "torchrun" or "use_env" in self.options

    @property
    def unknown_options(self) -> list[str]:
        return sorted(self.options.keys() - _TORCHRUN_SWITCHES - _TORCHRUN_OPTIONS)

    @property
    def workers(self) -> tuple[int, int] | None:
        """The fewest and the most ranks that it would start, or None if the line does not say in digits."""
        given = [name for name in ("nproc_per_node", *_COUNT_OPTIONS) if name in self.options]
        per_node = self.options[given[0]] if given else "1"
        node_count = self.options.get("nnodes") or self.options.get("num_nodes", "1")
        nodes = re.fullmatch(r"([1-9]\d{0,5})(?::([1-9]\d{0,5}))?", node_count)
        if nodes is None or not re.fullmatch(r"[1-9]\d{0,5}", per_node):
            return None
        fewest, most = int(nodes[1]), int(nodes[2] or nodes[1])
        return (fewest * int(per_node), most * int(per_node)) if fewest <= most else None


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*t?", PurePosixPath(program).name))


def end_of_python_options(argv: list[str]) -> int:
    """The index of the script, or of `-m` or `-c`, in a command that starts with the interpreter."""
    index = 1
    while (
        index < len(argv) and argv[index].startswith("-") and not re.match(r"-[A-Za-z]*?[mc]|-$", argv[index])
    ):
        index += 2 if argv[index] in ("-W", "-X") else 1
    return index


def find_launch(command: list[Word], *, nested: bool = False) -> Launch | None:
    """The launcher that a single command runs, looking through `VAR=value`, `uv run` and the like."""
    wrapped = False
    for index, word in enumerate(command):
        if word.is_assignment:
            continue
        program = PurePosixPath(word.value).name
        if program in _LAUNCHER_PROGRAMS or program == "accelerate" or is_python(program):
            return _read_launch(command[index:], nested)
        wrapped |= program in _WRAPPERS
        if not wrapped or program in _PACKAGE_COMMANDS or program.endswith((".py", ".sh")):
            break
    return None


def _read_launch(words: list[Word], nested: bool) -> Launch | None:
    values = [word.value for word in words]
    launcher, interpreter, start = PurePosixPath(values[0]).name, ["python"], 1
    if is_python(launcher):
        at = end_of_python_options(values)
        if len(values) < at + 2 or values[at] != "-m" or values[at + 1] not in _LAUNCHER_MODULES:
            return None
        launcher, interpreter, start = _LAUNCHER_MODULES[values[at + 1]], values[:at], at + 2
    elif launcher == "accelerate":
        if values[1:2] != ["launch"]:
            return None
        launcher, start = "accelerate launch", 2

    options, script_at = _read_options(values, start, is_torch="torch" in launcher)
    script = words[script_at:]
    if "no_python" in options or launcher in ("horovodrun", "mpirun", "mpiexec", "srun"):
        if not nested and (inner := find_launch(script, nested=True)):
            return replace(inner, launcher=launcher, words=words[:script_at] + inner.words)
        interpreter = []
    elif "m" in options or "module" in options:
        interpreter = [*interpreter, "-m"]
    return Launch(launcher, words[:script_at], interpreter, script, options)


def _read_options(values: list[str], index: int, *, is_torch: bool) -> tuple[dict[str, str], int]:
    """A launcher's options from `index` on, and the index of the script that follows them."""
    options = {}
    while index < len(values) and values[index].startswith("-"):
        name, equals, value = values[index].lstrip("-").partition("=")
        name = name.replace("-", "_")
        index += 1
        if not name:
            break
        if is_torch:
            name = _full_torchrun_name(name)
        if not equals and name not in _TORCHRUN_SWITCHES and index < len(values):
            following = values[index]
            is_script = following.endswith((".py", ".sh")) or is_python(following) or following == "torchrun"
            if name in _TORCHRUN_OPTIONS or not (following.startswith("-") or is_script):
                value, index = following, index + 1
        options[name] = value
    return options, index


def _full_torchrun_name(name: str) -> str:
    """torchrun takes any unambiguous prefix of an option, and `--nproc` is a common one."""
    matches = [known for known in _TORCHRUN_SWITCHES | _TORCHRUN_OPTIONS if known.startswith(name)]
    return matches[0] if len(matches) == 1 else name
