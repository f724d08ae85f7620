import pickle
import subprocess
import sys
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from outlast.spec import JobSpec, SpecError, check_spec, load_spec

HEAD = "name: gpt\nrun: python train.py\n"
FULL = f"""{HEAD}\
workers: {{min: 2, max: 8}}
spares: 1
resources: {{cpu: 4, gpu: auto, memory: 16Gi}}
env:
  NOTE: café   # a comment
checkpoint: {{path: "s3://bucket/gpt/", every: 1h30m, keep: 5, resume: latest}}
retry: {{max: 7, backoff: 500ms}}
hang_timeout: 2 minutes
priority: -3
"""


def load(folder, text):
    (folder / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_spec(folder / "job.yaml")


def refusal(folder, text):
    with pytest.raises(SpecError) as caught:
        load(folder, text)
    return str(caught.value)


def test_defaults(folder):
    assert load(folder, HEAD + "env:\ncheckpoint:\n  # path: x\n").model_dump() == {
        "name": "gpt",
        "kind": "training",
        "service": None,
        "run": "python train.py",
        "workdir": folder,
        "workers": {"min": 1, "max": 1},
        "spares": 0,
        "resources": {"cpu": 1.0, "gpu": 0, "memory": None, "mig": None, "gpu_memory": None},
        "env": {},
        "pip": [],
        "checkpoint": {
            "path": None,
            "every": {"every_seconds": 600, "every_steps": None},
            "keep": 3,
            "resume": None,
            "load": None,
        },
        "retry": {"max": 20, "backoff": 5.0},
        "hang_timeout": "auto",
        "priority": 0,
        "tensor_parallel": 1,
        "schedule": None,
        "timeout": None,
        "webhook": None,
    }


def test_yaml_python_and_json_agree(folder):
    spec = load(folder, FULL)
    assert (spec.resources.memory, spec.checkpoint.every.every_seconds) == (16 * 2**30, 5400)
    assert (spec.retry.backoff, spec.hang_timeout, spec.checkpoint.path) == (0.5, 120, "s3://bucket/gpt")
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec == load_spec(folder)
    assert spec == JobSpec(
        name="gpt",
        run="python train.py",
        workdir="job",
        workers={"min": 2, "max": 8},
        spares=1,
        resources={"cpu": 4, "gpu": "auto", "memory": "16 GiB"},
        env={"NOTE": "café"},
        checkpoint={"path": "s3://bucket/gpt", "every": timedelta(minutes=90), "keep": 5, "resume": "latest"},
        retry={"max": 7, "backoff": 0.5},
        hang_timeout=120,
        priority=-3,
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace("  NOTE: ", "\xa0\xa0NOTE:\xa0").replace("run: ", "run:\xa0"),
        lambda text: f"---\n{text}---\n",
        lambda text: text.replace("\n", " \t\n"),
        lambda text: text.replace("spares: ", "spares:\t"),
        lambda text: "".join(f"  {line}\n" for line in text.splitlines()),
    ],
)
def test_a_spec_means_the_same_however_it_is_saved(folder, save):
    assert load(folder, save(FULL)) == load(folder, FULL)


def test_env_values_stay_as_typed(folder):
    typed = [
        "3e-4",
        "true",
        "True",
        "no",
        "007",
        "1.10",
        "1:30",
        "null",
        "~",
        "2026-01-02",
        "0x1F",
        "a=b",
        "$HOME",
    ]
    spec = load(folder, HEAD + "env:\n" + "".join(f"  V{n}: {value}\n" for n, value in enumerate(typed)))
    assert list(spec.env.values()) == typed
    assert load(folder, HEAD + 'env: [A=1, "B="]').env == {"A": "1", "B": ""}
    assert load(folder, HEAD + "env:\n  <<: {A: 1, B: 2}\n  B: 3").env == {"A": "1", "B": "3"}
    assert JobSpec(name="a", run="b", env={"DEBUG": True, "N": 3}).env == {"DEBUG": "true", "N": "3"}


@pytest.mark.parametrize(("typed", "steps"), [("200 steps", 200), ("1 step", 1), ("10,000 Steps", 10_000)])
def test_checkpoints_by_step(folder, typed, steps):
    every = load(folder, f"{HEAD}checkpoint:\n  every: {typed}").checkpoint.every
    assert (every.every_steps, every.every_seconds) == (steps, None)


def test_paths_are_taken_from_the_spec_file(folder):
    (folder / "configs").mkdir()
    spec = load(folder / "configs", HEAD + "workdir: ..\ncheckpoint: {path: runs, resume: ~/old}")
    assert (spec.workdir, spec.checkpoint.path) == (folder, f"{folder}/configs/runs")
    assert spec.checkpoint.resume == f"{folder.parent}/home/old"


def test_a_requirements_file_is_read_at_load(folder):
    (folder / "requirements.txt").write_bytes(
        b"\xef\xbb\xbf# ours\r\ntimm>=1, <2  # why\r\n\r\n-r more.txt\r\n"
    )
    (folder / "more.txt").write_text("einops ; python_version > '3'\n")
    expected = ["timm>=1, <2", "einops ; python_version > '3'"]
    assert load(folder, HEAD + "pip: requirements.txt").pip == expected
    assert load(folder, HEAD + "pip: [-r requirements.txt, tqdm]").pip == [*expected, "tqdm"]


@pytest.mark.parametrize(
    ("rest", "line", "key", "fix"),
    [
        ("wokers: 2", 3, "wokers", "Did you mean `workers`?"),
        ("gpus: 2", 3, "gpus", "`gpu`, indented under `resources`"),
        ("retry:\n  max: 2\n  backof: 1s", 5, "retry.backof", "`backoff`"),
        ("zzz: 1", 3, "zzz", "name, kind, service, run"),
        ("name: again", 3, "name", "also on line 1"),
        ("env:\n  A: 1\n  A: 2", 5, "env.A", "also on line 4"),
        ("workers:\n  max: 2\n  min: 4", 5, "workers.min", "raise max to 4"),
        ("workers: {min: 2}", 3, "workers.max", "`max: 8`"),
        ("workers: 2-8", 3, "workers", "{min: 2, max: 8}"),
        ("workers: 0", 3, "workers", "`workers: 4`"),
        ("workers: true", 3, "workers", "`workers: 4`"),
        ("resources: 4", 3, "resources", "{cpu: 4, gpu: 1}"),
        ("resources: {cpu: lots}", 3, "resources.cpu", "`cpu: 4`"),
        ("resources: {cpu: inf}", 3, "resources.cpu", "`cpu: 4`"),
        ("resources: {gpu: 0.5}", 3, "resources.gpu", "whole number"),
        ("resources: {memory: 16}", 3, "resources.memory", "16GiB"),
        ("checkpoint: {every: 200}", 3, "checkpoint.every", "`200 steps` or `200s`"),
        ("checkpoint: {every: 2 epochs}", 3, "checkpoint.every", "`10m`"),
        ("checkpoint: {every: 0s}", 3, "checkpoint.every", "`10m`"),
        ("checkpoint: {keep: 0}", 3, "checkpoint.keep", "`keep: 3`"),
        ("checkpoint: {resume: true}", 3, "checkpoint.resume", "`resume: latest`"),
        ("checkpoint:\n  path: s3:/bucket", 4, "checkpoint.path", "s3://bucket/folder"),
        ("checkpoint:\n  path: s4://bucket", 4, "checkpoint.path", "s3://"),
        ("checkpoint:\n  path: $HOME/runs", 4, "checkpoint.path", "`~`"),
        ("checkpoint:\n  path: .", 4, "checkpoint.path", "./checkpoints"),
        ("checkpoint:\n  path: train.py/runs", 4, "checkpoint.path", "Name a folder"),
        ("retry: {backoff: -1s}", 3, "retry.backoff", "`30s`"),
        ("hang_timeout: never", 3, "hang_timeout", "`auto`"),
        ("env:\n  RANK: 0", 4, "env.RANK", "Remove it"),
        ("env:\n  CUDA_VISIBLE_DEVICES: 0,1", 4, "env.CUDA_VISIBLE_DEVICES", "{gpu: 1}"),
        ("env:\n  COLOUR: #fff", 4, "env.COLOUR", "in quotes"),
        ("pip: missing.txt", 3, "pip", "relative to `workdir`"),
        ("pip: timm einops", 3, "pip", "[timm, einops]"),
        ("pip: [numpy>=1,<3]", 3, "pip", "in quotes"),
        ("workdir: nowhere", 3, "workdir", "relative to the spec file"),
        ('schedule: "0 25 * * *"', 3, "schedule.cron", "bad hour"),
        ('schedule: "0 0 2 * * *"', 3, "schedule.cron", "has 6 fields"),
        ('schedule: {cron: "0 2 * * *", timezone: Berlin}', 3, "schedule.timezone", "Europe/Berlin"),
        ('schedule: {cron: "0 2 * * *", tz: UTC}', 3, "schedule.tz", "Did you mean `timezone`"),
        ('schedule: "TZ=America/New_York */5 2 * 3 0#2"', 3, "schedule.cron", "clocks skip"),
        ("timeout: 0", 3, "timeout", "above zero"),
        ("webhook: example.com/hook", 3, "webhook", "https://"),
        ("tensor_parallel: 2", 3, "tensor_parallel", "at most 1 worker"),
        ("schedule: */5 * * * *", 3, "schedule", "in quotes"),
        ("retry:\n\tmax: 2", 4, "", "plain spaces"),
        ("workers: {min: 1, max: 2\npriority: 1", 3, "workers", "not closed"),
        ("workers:2\npriority: 1", 3, "", "a space after the key"),
        ("```", 3, "", "Markdown"),
        ("checkpoint:\n  path: \u201cs3://bucket\u201d", 4, "checkpoint.path", "typographic"),
        ("---\nname: other", 4, "", "one job in each file"),
    ],
)
def test_a_refusal_names_file_line_key_and_fix(folder, rest, line, key, fix):
    message = refusal(folder, f"{HEAD}{rest}\n")
    assert message.startswith(f"{folder}/job.yaml, line {line}: {key}")
    assert fix in message and "\n" not in message


def test_every_problem_is_reported_at_once_and_a_misspelling_only_once(folder):
    first, second = refusal(folder, "name: my job\ncommand: python train.py").splitlines()
    assert "`name: my-job`" in first and "Did you mean `run`?" in second


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# nothing\n", "is empty"),
        ("- a\n- b\n", "`key: value`"),
        ("name: a\n", "run: is required"),
        (HEAD.encode("utf-16"), "Save the file as UTF-8"),
        (HEAD + "# \x07", "control character"),
        (HEAD + "#" * 300_000, "256 KiB"),
        (HEAD + "env: " + "[" * 500 + "]" * 500, "20 levels"),
        (HEAD + "env: &loop {A: *loop}", "20 levels"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            "20,000 values",
        ),
        (HEAD + "priority: !!python/object/apply:os.getpid []", "tag"),
    ],
    ids=range(10),
)
def test_a_file_that_is_no_spec(folder, content, cause):
    assert cause in refusal(folder, content)


def test_a_missing_file_gives_an_error_that_can_be_pickled(folder):
    with pytest.raises(SpecError, match=r"other\.yaml: cannot be read") as caught:
        load_spec(folder / "other.yaml")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "env",
    [
        *[
            f"\n  TOKEN: {value}"
            for value in ["*s3cret", "!s3cret", "&s3cret", "@s3cret", "'s3cret", "a: s3cret"]
        ],
        *["\n  TOKEN: [s3cret]", "\n  TOKEN=s3cret", "{TOKEN=s3cret}", "{TOKEN:s3cret}", "[s3cret]"],
        *[
            "\nTOKEN: s3cret",
            "{RANK: s3cret}",
            "{TOKEN: s3cret, TOKEN: s3cret}",
            "{TOKEN: s3cret}\nworkers: x",
        ],
    ],
)
def test_no_message_shows_a_value_of_env(folder, env):
    assert "s3cret" not in refusal(folder, f"{HEAD}env: {env}\n")


def test_python_shows_no_value_of_env_either():
    spec = JobSpec(name="a", run="b", env={"TOKEN": "s3cret"})
    assert "s3cret" not in f"{spec} {spec!r}"
    with pytest.raises(ValidationError) as caught:
        JobSpec(env={"TOKEN": "s3cret", "RANK": "s3cret"})
    assert "s3cret" not in f"{caught.value} {caught.value!r}"


@pytest.mark.parametrize(
    ("run", "fix"),
    [
        ("python trian.py", "Did you mean train.py?"),
        ("python -u -X dev src/train.py | tee log", "Did you mean train.py?"),
        ("torchrun --nproc-per-node 2 other.sh", "there is no other.sh"),
        ("python ../train.py", "Set `workdir`"),
        ("train.py --lr 1", "`run: python train.py --lr 1`"),
        ("./train.py", "`run: python ./train.py`"),
        ("python -m train.py", "`python train.py`"),
        ("python scratch/try.py", ".gitignore, line 2"),
        ("python -m scratch.try", ".gitignore, line 2"),
        ("bash launch.sh", "python train.py --lr $LR  # in launch.sh\n    workers: 4"),
    ],
)
def test_a_script_that_the_workers_could_not_run(folder, run, fix):
    (folder / "scratch").mkdir()
    (folder / "scratch/try.py").touch()
    (folder / ".gitignore").write_text("*.log\nscratch/\n")
    (folder / "launch.sh").write_text(
        "# it's ours\nLR=1\ntorchrun --nproc_per_node=4 \\\n  train.py --lr $LR\n"
    )
    message = refusal(folder, f"name: a\nrun: {run}")
    assert ", line 2: run: " in message and fix in message
    with pytest.raises(SpecError, match=r"^run: "):
        check_spec(JobSpec(name="a", run=run, workdir=folder))


@pytest.mark.parametrize(
    "run",
    [
        "python -m pytest",
        "python -c pass",
        "cd src && python x.py",
        "python $SCRIPT",
        "python /opt/x.py",
        "make",
    ],
)
def test_what_only_the_workers_can_find_is_left_to_them(folder, run):
    assert load(folder, f"name: a\nrun: {run}").run == run


@settings(
    max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.integers(0, len(FULL)), st.integers(0, 12), st.text("\n\t :-[]{},&*!|>'\"#%\\~$=0.9e²é?", max_size=3)
)
def test_no_typo_crashes_the_loader(folder, at, deleted, inserted):
    try:
        spec = load(folder, FULL[:at] + inserted + FULL[at + deleted :])
    except SpecError as error:
        assert all(problem.line for problem in error.problems)
    else:
        assert JobSpec.model_validate_json(spec.model_dump_json()) == spec


def test_importing_loads_nothing_heavy():
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import outlast.spec, sys; print(*sys.modules)"], text=True
    )
    assert not {"torch", "ray", "fsspec", "numpy"} & set(loaded.split())
