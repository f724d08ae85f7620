"""`python -m outlast.inference.pinning SOURCE [COPIES]`: prints the folder of SOURCE's newest checkpoint.

An inference job is pinned to that one, so that all its workers have the same model whenever they start. A run
that goes on would delete it in time, so then it is copied under COPIES first.
"""

import os
import posixpath
import shutil
import sys
from contextlib import suppress

from outlast_checkpoint import CheckpointError, list_checkpoints, open_storage
from outlast_checkpoint.manifest import FILE_NAME


def pin(source: str, copies: str = "") -> str:
    if not (checkpoints := list_checkpoints(source)):
        raise CheckpointError(f"there is no checkpoint under {source}")
    newest = checkpoints[-1]
    if not copies:
        return newest.url
    copy = posixpath.join(copies, newest.folder)
    if newest.folder not in {each.folder for each in list_checkpoints(copies)}:
        _copy(newest.url, copy)
    return copy


def _copy(source: str, destination: str) -> None:
    (here, folder), (there, target) = open_storage(source), open_storage(destination)
    there.makedirs(target, exist_ok=True)
    names = [posixpath.basename(path) for path in here.ls(folder, detail=False)]
    # The manifest is the commit, so it goes last.
    for name in sorted(names, key=lambda name: name == FILE_NAME):
        old, new = f"{folder}/{name}", f"{target}/{name}"
        if "://" not in source + destination:
            with suppress(OSError):  # On another disk, or from an attempt that was cut short.
                os.link(old, new)
            if os.path.exists(new) and os.path.samefile(old, new):
                continue
        if here.protocol == there.protocol:
            here.cp_file(old, new)
        else:
            with here.open(old, "rb") as reading, there.open(new, "wb") as writing:
                shutil.copyfileobj(reading, writing, 16 << 20)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(os.fsencode(pin(*sys.argv[1:])))
    except (CheckpointError, OSError) as error:
        sys.exit(str(error))
