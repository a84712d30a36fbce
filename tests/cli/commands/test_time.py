import pytest
from harness import timed
from harness.commands import as_json, tracerec


def slow_storage(rank, step):
    return {"data": 21 if rank else 1, "update": 502 if (rank, step) == (0, 77) else 2}


@pytest.mark.parametrize("skew", [0, 3000])
def test_the_split_of_each_rank(tmp_path, skew):
    timed.timed_trace(tmp_path, 200, slow_storage, ranks=2, skew=skew)
    report = as_json(tmp_path, "time")
    usual = {"step": 0.036, "forward": 0.004, "backward": 0.008, "update": 0.002, "other": 0.001}
    assert [rank["median_seconds"] for rank in report["ranks"]] == [
        usual | {"data": 0.001, "peers": 0.020},
        usual | {"data": 0.021, "peers": 0},
    ]
    assert (report["clock"], report["ranks"][0]["steps"]) == ("host", 199)
    slowest = [rank["slowest"][0] for rank in report["ranks"]]
    assert [(each["step"], each["phase"]) for each in slowest] == [(77, "update"), (78, "peers")]
    assert slowest[0]["location"] == {"file": "train.py", "line": timed.STEP}


def test_the_text(tmp_path):
    timed.timed_trace(tmp_path, 200, slow_storage, ranks=2, device="cuda:0")
    lines = [
        " ".join(line.split())
        for line in tracerec(tmp_path, "time", "trace.zst").stdout.split("\n")
    ]
    assert "rank 0 36.0 ms 1.00 ms 4.00 ms 8.00 ms 20.0 ms 2.00 ms 1.00 ms" in lines
    assert "In step 77, rank 0 lost most in update: train.py:13" in lines
    assert lines[-2].startswith("note: this is not device time")


def test_a_long_run_is_sampled(tmp_path):
    timed.timed_trace(tmp_path, 9000, lambda rank, step: step == 4321 and {"data": 99})
    (rank,) = as_json(tmp_path, "time")["ranks"]
    assert rank["sampled_steps"] < rank["steps"] == 8999
    assert rank["slowest"][0]["step"] == 4321


@pytest.mark.parametrize(
    ("steps", "options", "said"), [(1, (), "record more steps"), (9, ("--rank", 3), "no rank 3")]
)
def test_nothing_to_show(tmp_path, steps, options, said):
    timed.timed_trace(tmp_path, steps, lambda rank, step: None)
    result = tracerec(tmp_path, "time", "trace.zst", *options)
    assert (result.returncode, said in result.stderr) == (2, True)
