"""Loading a trained model into an inference job."""

import os
from typing import Any

from outlast_checkpoint import CheckpointNotFoundError
from outlast_checkpoint.inspection import open_reader, select
from outlast_checkpoint.loading import Target, fill
from outlast_checkpoint.storage import Url, storage_at
from outlast_checkpoint.tree import Plan


def load_checkpoint(path: Url | None = None, /, **state: Any) -> int:
    """Fill `model=model`, and whatever else the training job tracked, from a checkpoint. Returns its step.

    `path` is by default the spec's `checkpoint.load`. Only the bytes of what is named are read.
    """
    if not state:
        raise TypeError("Name what to load as the training job did, as in load_checkpoint(model=model).")
    if not (path := path or os.environ.get("OUTLAST_RESUME_FROM")):
        raise CheckpointNotFoundError("No checkpoint is named. Add `checkpoint: {load: JOB}` to the spec.")
    storage = storage_at(path, None)
    checkpoint = select(storage, None)[0]
    reader = open_reader(storage, checkpoint)
    plan = Plan(state, reader.manifest.skeleton_for(0), reader.manifest.tensors)
    fill(reader, (part for name, tensor in plan.targets for part in Target.of(name, tensor)))
    plan.finish()
    return checkpoint.step
