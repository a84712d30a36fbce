"""`analyze --each` groups trace files into runs."""

from harness.artifacts import CLEAN_BYTES, ONE_STEP, unpacked
from harness.streams import trace_bytes
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.group_runs import runs_in


def host(rank, world_size):
    variables = (("RANK", str(rank)), ("WORLD_SIZE", str(world_size)))
    return trace_bytes([definitions.Process(1, 0, "host", (), "3", 0, variables), *ONE_STEP])


def test_the_hosts_of_one_job_stay_together(tmp_path):
    members = {f"{job}/host{rank}/trace.zst": host(rank, 2) for job in "ab" for rank in (0, 1)}
    unpacked(tmp_path, {**members, "a/alone.zst": host(0, 1), "a/plain.zst": CLEAN_BYTES})
    runs = [[str(f.path.relative_to(tmp_path)) for f in run.files] for run in runs_in([tmp_path])]
    assert sorted(runs) == [
        ["a/alone.zst"],
        ["a/host0/trace.zst", "a/host1/trace.zst"],
        ["a/plain.zst"],
        ["b/host0/trace.zst", "b/host1/trace.zst"],
    ]


def test_a_launcher_that_sets_no_rank(tmp_path):
    def task(rank):
        process = definitions.Process(1, 0, "host", (), "3", 0, ())
        group = definitions.ProcessGroup(1, "0", "nccl", (0, 1))
        return trace_bytes([process, group, events.Rank(rank, 2), *ONE_STEP])

    unpacked(tmp_path, {f"task{rank}.zst": task(rank) for rank in (0, 1)})
    assert [len(run.files) for run in runs_in([tmp_path])] == [2]
