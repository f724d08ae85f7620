"""What earlier runs left under a job's checkpoint path, and which of them it resumes.

Storage is read by a child process, `python -m outlast.controller.earlier_runs`, because it may need the
credentials in the job's `env`, and may hang.
"""

import asyncio
import os
import sys
from pathlib import Path

from outlast.controller.jobs import Refused
from outlast.spec import JobSpec

_LOOK_SECONDS = 25.0


async def settle(spec: JobSpec, root: str, known_to_have_runs: bool) -> tuple[str | None, list[str]]:
    """The folder to start from, if any, and what to tell the submitter."""
    resume = spec.checkpoint.resume
    if resume is None:
        has_runs = known_to_have_runs if "://" in root else await asyncio.to_thread(_has_local_runs, root)
        notice = (
            f"Earlier runs left checkpoints in {root}. This run starts afresh; to continue the newest, "
            "set `checkpoint: {resume: latest}`."
        )
        return None, [notice] if has_runs else []
    if resume != "latest":
        return resume, [f"Resuming from {resume}."]
    if newest := await _ask_child(root, spec.env):
        return newest, [f"Resuming from {newest}, the newest earlier run."]
    return None, [f"No run in {root} has an Outlast checkpoint, so this one starts afresh."]


def _has_local_runs(root: str) -> bool:
    return any(Path(root).glob("*/*"))


async def _ask_child(root: str, env: dict[str, str]) -> str:
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-m", __name__, root]
    child = await asyncio.create_subprocess_exec(*command, env=os.environ | env, stdout=pipe, stderr=pipe)
    try:
        output, errors = await asyncio.wait_for(child.communicate(), _LOOK_SECONDS)
    except TimeoutError:
        child.kill()
        await child.wait()
        cause = f"it did not answer in {_LOOK_SECONDS:g} s"
    else:
        if child.returncode == 0:
            return os.fsdecode(output)
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
    raise Refused(f"`checkpoint.resume` is latest, but {root} cannot be read: {cause}")


def newest_run(root: str) -> str:
    """The folder under `root` whose checkpoint was saved last, or nothing."""
    from outlast_checkpoint import list_checkpoints, open_storage

    files, path = open_storage(root)
    try:
        folders = [entry["name"] for entry in files.ls(path, detail=True) if entry["type"] == "directory"]
    except FileNotFoundError:
        return ""
    runs = [f"{root.rstrip('/')}/{folder.rstrip('/').rpartition('/')[2]}" for folder in folders]
    saves = [(checkpoint.created, run) for run in runs for checkpoint in list_checkpoints(run)]
    return max(saves)[1] if saves else ""


if __name__ == "__main__":
    sys.stdout.buffer.write(os.fsencode(newest_run(sys.argv[1])))
