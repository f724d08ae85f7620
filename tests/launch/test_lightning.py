from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("lightning"), reason="Lightning is not installed")

PLACE = {
    "RANK": "2",
    "WORLD_SIZE": "3",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "2",
    "GROUP_WORLD_SIZE": "2",
    "TORCHELASTIC_RUN_ID": "job",
}
REPORT = """
import lightning as L, torchmetrics.utilities.prints as prints
print(was_preloaded, L.pytorch.utilities.rank_zero_only.rank, prints.rank_zero_only.rank)
for options in ({}, {"devices": "auto"}, {"devices": 1, "strategy": "ddp"}, {"devices": 1}):
    print(L.Trainer(accelerator="cpu", logger=False, **options).world_size)
"""


@pytest.mark.parametrize(("first", "preloaded"), [("import lightning", True), ("len('')", False)])
def test_lightning_knows_its_rank_and_size_whenever_it_is_imported(start, first, preloaded):
    source = f"""
{first}
import gc, sys
was_preloaded = "lightning" in sys.modules and id(sys.modules["lightning"]) not in map(id, gc.get_objects())
"""
    code, output = start(source + REPORT).run(**PLACE)
    assert (code, output.splitlines()[-5:]) == (0, [f"{preloaded} 2 1", "3", "3", "3", "1"]), output
