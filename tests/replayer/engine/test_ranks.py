"""Which processes trained, and as which rank."""

import pytest
from harness.replays import RETURN, backward
from harness.streams import trace_bytes
from tracerec.replayer.engine.observer import Observer
from tracerec.replayer.engine.ranks import RankProcesses
from tracerec.replayer.engine.run import Run
from tracerec.replayer.overview.overview import Focus, Overview
from tracerec.traces.records import definitions, events
from tracerec.traces.sources.trace import Trace

LAUNCHED = definitions.Process(1, 0, "", (), "", 0, (("RANK", "2"), ("WORLD_SIZE", "4")))
GROUP = definitions.ProcessGroup(1, "0", "gloo", (0, 1, 2, 3))
JOIN = [events.InitProcessGroup(0), events.Rank(3, 4), RETURN]
STEP = [*backward(), events.StepEnd(1)]


@pytest.mark.parametrize(
    ("records", "rank"),
    [
        pytest.param(STEP, 0, id="alone"),
        pytest.param([LAUNCHED, *STEP], 2, id="by environment"),
        pytest.param([LAUNCHED, *JOIN, *STEP], 3, id="joins but issues no collective"),
        pytest.param([GROUP, *STEP, *JOIN], 3, id="joins after a step"),
    ],
)
def test_every_command_gives_a_process_the_same_rank(tmp_path, records, rank):
    launcher, worker = [events.LoadWeights(0, 0, 0, False)], [events.Worker(0, 1, "Data", False)]
    path = tmp_path / "trace.zst"
    path.write_bytes(trace_bytes(launcher, records, worker))
    run = Run(Trace([path]))
    list(run.replay(lambda state: Observer()))
    assert run.ranks == [rank]
    assert [process.rank for process in RankProcesses(Trace([path])).all] == [rank]
    assert [lane.rank for lane in Overview(Trace([path]), Focus()).lanes] == [rank]
