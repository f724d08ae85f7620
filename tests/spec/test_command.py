import shlex
import subprocess
import textwrap

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from outlast.spec import JobSpec


def spec_of(run, **rest):
    return JobSpec(name="job", run=run, **rest)


def refusal(run, **rest):
    with pytest.raises(ValidationError) as caught:
        spec_of(run, **rest)
    return str(caught.value.errors()[0]["ctx"]["error"])


@pytest.mark.parametrize(
    ("run", "argv"),
    [
        ("python t.py --name 'a b' \"c\" d\\ e ''", ["python", "t.py", "--name", "a b", "c", "d e", ""]),
        (
            "python t.py '$HOME' '*.bin' \"a|b\" dims=[1,2]",
            ["python", "t.py", "$HOME", "*.bin", "a|b", "dims=[1,2]"],
        ),
        ("python t.py \\\n  --lr 1 \\  \r\n  --x\n", ["python", "t.py", "--lr", "1", "--x"]),
        (yaml.safe_load("python t.py \\\n  --lr 1"), ["python", "t.py", "--lr", "1"]),
        ("# it's ours\npython t.py a#b # done", ["python", "t.py", "a#b"]),
        ("python t.py --strategy deepspeed", ["python", "t.py", "--strategy", "deepspeed"]),
        (["python", "t.py", 3, "$HOME", "a b"], ["python", "t.py", "3", "$HOME", "a b"]),
    ],
)
def test_one_plain_command_needs_no_shell(run, argv):
    assert spec_of(run).argv == argv


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab \n\\'\"$*|#=~", max_size=6), max_size=4))
def test_quoted_words_arrive_unchanged(words):
    assert spec_of(shlex.join(["echo", *words])).argv == spec_of(["echo", *words]).argv == ["echo", *words]


@pytest.mark.parametrize(
    ("run", "output", "exit_code"),
    [
        ('echo "$WHO" ${WHO}', "me me", 0),
        ("echo *.py ~ {1..2}", "train.py /home 1 2", 0),
        ("echo a | tr a b && echo c > f; cat < f", "b c", 0),
        ("echo a\necho \\\n  b", "a b", 0),
        ("A=$WHO printenv A", "me", 0),
        ("cat <<END\nit's\nEND", "it's", 0),
        ("exit 3", "", 3),
        ("false | tee log", "", 1),
        ("false\necho done", "", 1),
    ],
)
def test_a_shell_line_runs_in_bash_and_hides_no_failure(folder, run, output, exit_code):
    argv = spec_of(run).argv
    env = {"WHO": "me", "HOME": "/home", "PATH": "/usr/bin:/bin"}
    result = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
    assert (argv[:2], result.stdout.split(), result.returncode) == (["bash", "-c"], output.split(), exit_code)


def test_leading_assignments_join_the_environment():
    spec = spec_of("A=1 B='x y' python t.py C=2", env={"A": "0", "D": "4"})
    assert (spec.argv, spec.env) == (["python", "t.py", "C=2"], {"A": "1", "B": "x y", "D": "4"})


@pytest.mark.parametrize(
    ("run", "argv", "workers"),
    [
        ("torchrun t.py", "python t.py", (1, 1)),
        ("torchrun --standalone --nproc_per_node=4 t.py --nnodes 9", "python t.py --nnodes 9", (4, 4)),
        (
            "A=1 torchrun --nproc-per-node 2 \\\n --nnodes 1:4 --rdzv-endpoint h:1 -r 3 t.py",
            "python t.py",
            (2, 8),
        ),
        ("/env/bin/torchrun --nproc 3 -m pkg.train -x", "python -m pkg.train -x", (3, 3)),
        ("torchrun --no-python --nproc_per_node=2 ./t.sh a", "./t.sh a", (2, 2)),
        ("python3 -u -m torch.distributed.run --nproc_per_node=2 -- t.py", "python3 -u t.py", (2, 2)),
        ("python -m torch.distributed.launch --use_env --nproc_per_node=2 t.py", "python t.py", (2, 2)),
        (["torchrun", "--nproc-per-node", 2, "t.py"], "python t.py", (2, 2)),
    ],
)
def test_torchrun_becomes_the_command_of_one_rank(run, argv, workers):
    spec = spec_of(run)
    assert (spec.argv, (spec.workers.min, spec.workers.max)) == (argv.split(), workers)
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec


def test_workers_may_widen_torchruns_count_but_not_contradict_it():
    assert spec_of("torchrun --nproc_per_node=gpu t.py", workers=3).workers.max == 3
    assert spec_of("torchrun --nnodes=1 t.py", workers=3).workers.max == 3
    assert spec_of("torchrun --nproc_per_node=2 t.py", workers={"min": 1, "max": 4}).workers.max == 4
    assert "`workers: 8`, or `run: python t.py`" in refusal("torchrun --nproc_per_node=8 t.py", workers=2)
    assert "`workers: 8`" in refusal("torchrun --nproc_per_node=gpu t.py")


@pytest.mark.parametrize(
    ("run", "instead", "workers"),
    [
        ("accelerate launch --multi_gpu --num_processes 4 t.py --lr 1", "python t.py --lr 1", 4),
        ("accelerate launch --config_file a.yaml --multi_gpu t.py", "python t.py", 1),
        (
            "deepspeed --num_gpus=2 --num_nodes 2 t.py --deepspeed ds.json",
            "python t.py --deepspeed ds.json",
            4,
        ),
        ("mpirun -np 2 python t.py", "python t.py", 2),
        ("srun torchrun --nproc_per_node 2 t.py", "python t.py", 2),
        ("uv run torchrun --nproc_per_node=2 t.py", "uv run python t.py", 2),
        ("python -m torch.distributed.launch --nproc_per_node=2 t.py", "python t.py", 2),
        ("cd src && torchrun --nproc_per_node=2 t.py | tee log", "cd src && python t.py | tee log", 2),
        ("torchrun --nproc_per_node=$(nproc) t.py $OUT", "python t.py $OUT", 1),
        ("pip install deepspeed\ntorchrun --nproc_per_node=2 t.py", "pip install deepspeed\npython t.py", 2),
        (["bash", "-lc", "torchrun --nproc_per_node=2 t.py"], "python t.py", 2),
        ("torchrun --nproc_per_nod3=2 t.py", "python t.py", 1),
    ],
)
def test_other_launchers_are_refused_with_lines_that_work(run, instead, workers):
    advice = [line for line in refusal(run).splitlines() if line.startswith("    ")]
    spec = JobSpec(name="job", **yaml.safe_load(textwrap.dedent("\n".join(advice))))
    assert (spec.run, spec.workers.max) == (instead, workers)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (" ", "is empty"),
        ([], "is empty"),
        ("A=1", "runs nothing"),
        ("python t.py 'a", "never closed"),
        ("torchrun --nproc_per_node 2", "no script"),
        ("WORLD_SIZE=2 python t.py", "WORLD_SIZE is set by Outlast"),
        ("CUDA_VISIBLE_DEVICES=0,1 python t.py | tee log", "{gpu: 1}"),
        (["python t.py --lr 1"], "one word"),
        ("python t.py \u2013lr \u201c1\u201d", "typographic"),
        ("x" * 200_000, "into a script"),
    ],
    ids=range(10),
)
def test_a_command_that_cannot_be_meant(run, cause):
    assert cause in refusal(run)
