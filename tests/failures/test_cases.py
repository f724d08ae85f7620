"""cases.jsonl holds logs reconstructed from the public threads in each case's `source`, not captured ones.

They are model-labelled, no person has reviewed the labels, and misleading cases are over-represented.
"""

import json
from pathlib import Path

import pytest

from outlast.failures import explain, explain_file

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]
SURVIVED = """\
ERROR uploader: Connection reset by peer
WARNING: uncorrectable ECC error count was reset on GPU 3
Traceback (most recent call last):
  File "/app/data.py", line 9, in fetch
TimeoutError: The read operation timed out
step 1 loss 2.9
step 2 loss 2.8
step 3 loss 2.7
"""
DISGUISES = {
    "plain": lambda log: log,
    "windows": lambda log: "\ufeff" + log.replace("\n", "\r\n"),
    "coloured": lambda log: "".join(f"\x1b[31m{line}\x1b[0m\n" for line in log.splitlines()),
    "after a progress bar": lambda log: " 10%|#  | 1/10 [00:01<00:09]\r 20%|## | 2/10 [00:02<00:08]\r" + log,
    "timestamped": lambda log: "".join(f"2026-03-14T09:26:53.120Z {line}\n" for line in log.splitlines()),
    "through ray": lambda log: "".join(
        f"(Worker pid=41, ip=192.0.2.1) {line}\n" for line in log.splitlines()
    ),
    "after survived trouble": lambda log: SURVIVED + log,
    "before a tracker's summary": lambda log: (
        log + "\nwandb: Run summary:\nwandb: loss 2.31\nwandb: step 512\n"
    ),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_every_case_gets_its_label(disguise):
    verdicts = {case["id"]: explain(DISGUISES[disguise](case["log"]), case["exit_code"]) for case in CASES}
    labels = {case["id"]: case["class"] for case in CASES}
    assert {
        name: verdict for name, verdict in verdicts.items() if verdict.failure_class != labels[name]
    } == {}


def test_a_file_gets_the_same_verdict_as_its_text(tmp_path):
    for case in CASES:
        (tmp_path / "log").write_bytes(b"\xff\xfe\x00 not text\n" + case["log"].encode())
        assert explain_file(tmp_path / "log", case["exit_code"]) == explain(case["log"], case["exit_code"])
