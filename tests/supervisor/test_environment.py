from outlast import JobSpec
from outlast.contract import Assignment, Directive
from outlast.records import Progress
from outlast.supervisor.environment import of_ranks
from outlast.supervisor.roster import Slot
from outlast.worker.news import Facts


def test_each_rank_sees_its_nodes_gpus_with_its_own_at_its_local_rank():
    assignment = Assignment(
        job_id="job",
        spec=JobSpec(name="job", run="python train.py"),
        gpus_per_worker=2,
        checkpoint_path="/checkpoints",
        resume_from=None,
        progress=Progress(),
        directive=Directive(min_workers=3, max_workers=3),
    )
    held = [("a", ["6", "7"]), ("a", ["2", "3"]), ("b", ["0", "1"])]
    slots = [Slot(id, node, 0.0, Facts("host", gpus, "", "")) for id, (node, gpus) in enumerate(held)]
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "CUDA_VISIBLE_DEVICES")
    assert [tuple(each[name] for name in names) for each in of_ranks(slots, assignment, ("host", 1), 0)] == [
        ("0", "0", "2", "0", "6,2,7,3"),
        ("1", "1", "2", "0", "6,2,7,3"),
        ("2", "0", "1", "1", "0,1"),
    ]
