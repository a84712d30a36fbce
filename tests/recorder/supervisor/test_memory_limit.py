from tracerec.recorder.supervisor.memory_limit import Cgroup
from tracerec.traces.records.events import MemoryLimit


def cgroup(root, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Cgroup(root / "membership", root)


def test_v2_takes_the_lowest_limit_above_the_job(tmp_path):
    files = {"job/memory.max": "4096\n", "job/task/memory.max": "max\n"}
    files["job/task/memory.events"] = "oom 5\noom_kill 2\n"
    found = cgroup(tmp_path, "0::/job/task\n", files)
    assert (found.limit(), found.kills()) == (MemoryLimit(4096, of_cgroup=True), 2)


def test_v1_with_no_limit_falls_back_on_the_machine(tmp_path):
    files = {"memory/job/memory.limit_in_bytes": f"{2**63 - 4096}\n"}
    files["memory/job/memory.oom_control"] = "oom_kill_disable 0\noom_kill 1\n"
    found = cgroup(tmp_path, "3:cpu:/other\n4:memory:/job\n", files)
    assert not found.limit().of_cgroup
    assert found.kills() == 1
