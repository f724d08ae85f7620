import pytest
import torch

import outlast
from outlast import JobSpec, SpecError
from outlast.inference.pinning import pin
from outlast.spec import load_spec
from outlast_checkpoint import Checkpointer, CheckpointMismatchError, CheckpointNotFoundError


@pytest.fixture
def read(tmp_path):
    (tmp_path / "app.py").touch()

    def read(text):
        (tmp_path / "job.yaml").write_text(f"name: job\n{text}\n")
        return load_spec(tmp_path)

    return read


@pytest.mark.parametrize("named", ["app.py:Model", "app:Model", "app.Model", "{class: ./app.py:Model}"])
def test_a_service_is_read_in_its_short_forms_and_from_its_own_json(read, named):
    spec = read(f"service: {named}\nreplicas: 2\nresources: {{mig: MIG 1G.10GB}}\ncheckpoint: {{load: gpt}}")
    assert (spec.kind, spec.workers.max, spec.resources.mig) == ("inference", 2, "1g.10gb")
    assert spec.service.class_.endswith(":Model") and spec.checkpoint.load == "gpt"
    assert JobSpec.model_validate(spec.model_dump(mode="json")) == spec


def test_a_batch_command_and_a_lone_trainer_may_have_slices(read, tmp_path):
    batch = read(
        "kind: inference\nrun: ls\nworkers: 7\nresources: {gpu_memory: 8GB}\ncheckpoint: {load: ./m}"
    )
    assert (batch.resources.gpu_memory, batch.checkpoint.load) == (8 * 10**9, str(tmp_path.resolve() / "m"))
    assert read("run: python app.py\nresources: {mig: nvidia.com/mig-3g.40gb}").resources.mig == "3g.40gb"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (
            "run: python app.py\nworkers: {max: 2}\nresources: {mig: 1g.10gb}",
            "line 4: resources.mig: asks for MIG",
        ),
        ("run: torchrun --nproc-per-node 2 app.py\nresources: {gpu_memory: 8GB}", "NCCL"),
        ("service: app:M\nresources: {mig: 9g.99gb}", "'9g.99gb' is not a MIG profile"),
        ("service: app:M\nresources: {mig: 1g.10gb, gpu: 1}", "Keep one of the two"),
        ("service: app:M\nresources: {mig: 1g.10gb, gpu_memory: 8GB}", "Keep one of the two"),
        ("service: app:M\nresources: {gpu_memory: 8}", "Give the unit"),
        ("service: app:M\nmig: 1g.10gb", "indented under `resources`"),
        ("service: app:M\nrun: python app.py", "Keep one of the two"),
        ("service: app:M\nkind: training", "Write `kind: inference`"),
        ("service: app:M\nspares: 1", "is not for a service"),
        ("service: app:M\nreplicas: 0", "line 3: replicas: must be a number"),
        ("service: app:M\nreplicas: 2\nworkers: 2", "line 3: replicas"),
        ("service: app.py", "does not name a class"),
        ("service: apps.py:M", "Did you mean app.py?"),
        ("service: {class: 'app:M', replicas: 2}", "Did you mean `replicas`, not indented?"),
        ("service: {class: 'app:M', batch_size: 2}", "Did you mean `batch`"),
        ("service: {port: 80}", "service.class: is required"),
        ("kind: inference", "or `service`"),
        ("kind: serving\nrun: python app.py", "'training' or 'inference'"),
        ("run: python app.py\ncheckpoint: {load: gpt}", "use `resume`"),
        ("service: app:M\ncheckpoint: {resume: latest}", "use `load`"),
    ],
)
def test_a_wrong_inference_spec_gets_one_complaint_with_the_fix(read, text, complaint):
    with pytest.raises(SpecError) as refusal:
        read(text)
    assert complaint in str(refusal.value) and len(refusal.value.problems) == 1


def test_a_pinned_model_outlasts_the_run_that_goes_on_and_loads_without_its_optimizer(tmp_path, monkeypatch):
    trained, run = torch.nn.Linear(3, 2), str(tmp_path / "run")
    with Checkpointer(run, keep=1) as checkpoints:
        checkpoints.save(1, {"model": trained, "optimizer": {"moment": torch.ones(5)}}).result()
        weight, pinned = trained.weight.clone(), pin(run, str(tmp_path / "copies"))
        assert pin(run, str(tmp_path / "copies")) == pinned
        checkpoints.save(2, {"model": torch.nn.Linear(3, 2)})
    monkeypatch.delenv("OUTLAST_RESUME_FROM", raising=False)
    with pytest.raises(CheckpointNotFoundError, match="load: JOB"):
        outlast.load_checkpoint(model=trained)
    monkeypatch.setenv("OUTLAST_RESUME_FROM", pinned)
    assert outlast.load_checkpoint(model=(model := torch.nn.Linear(3, 2))) == 1
    assert torch.equal(model.weight, weight)
    assert outlast.load_checkpoint(run, model=model) == 2
    with pytest.raises(CheckpointMismatchError):
        outlast.load_checkpoint(model=torch.nn.Linear(4, 2))
