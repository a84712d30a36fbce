"""Plants faults under each style of parallelism. The results are the table in docs/support.md.

`make snapshots ONLY=tests/analyzers/test_parallel_styles.py` rewrites its rows.
"""

import functools
import re

import pytest
import torch
from harness import parallel
from harness.commands import ROOT
from harness.effort import tiered
from harness.models import batch
from harness.ranks import fsdp_on_cpu, on_ranks
from harness.recorder_internals import call_with
from harness.runner import ProgramRunner
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tracerec.analyzers.report_text import render

pytestmark = [pytest.mark.slow, fsdp_on_cpu]

PAGE = ROOT / "docs" / "support.md"
EPOCHS = 4

STYLES = {
    "DDP": (2, parallel.ddp),
    "Gradients all-reduced by hand": (2, parallel.by_hand),
    "FSDP2": (2, parallel.fsdp2),
    "Hybrid sharding": (4, parallel.hybrid),
    "Tensor parallel": (2, parallel.tensor_parallel),
    "FSDP2 with tensor parallel": (4, parallel.fsdp2_and_tensor_parallel),
    "Pipeline": (2, parallel.pipeline),
    "Pipeline with FSDP2": (4, parallel.pipeline_and_fsdp2),
    "FSDP1": (2, parallel.fsdp1),
    "FSDP1 with `use_orig_params`": (2, functools.partial(parallel.fsdp1, use_orig_params=True)),
    **{f"DeepSpeed ZeRO {n}": (2, functools.partial(parallel.zero, stage=n)) for n in (1, 2, 3)},
}

# For each column: the run that has its fault, and the rule that should find it.
COLUMNS = (
    ("stuck", "optimizer/weights-stuck"),
    ("faulty", "optimizer/stale-gradient"),
    ("faulty", "optimizer/scheduler-cadence"),
    ("faulty", "sampler/same-order"),
    ("stuck", "memory/growth"),
    ("faulty", "distributed/replica-drift"),
)


def train(style, kind):
    ranks, build = STYLES[style]

    @on_ranks(ranks)
    def program(rank):
        is_faulty, is_stuck, kept = kind == "faulty", kind == "stuck", []
        job = build(0.0 if is_stuck else 0.02 if is_faulty and rank == 1 else 0.01)
        data = TensorDataset(*batch(48 * job.shards))
        sampler = DistributedSampler(data, job.shards, job.shard)
        loader = DataLoader(data, 8, sampler=sampler)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(job.optimizer, EPOCHS)
        for epoch in range(EPOCHS):
            sampler.set_epoch(0 if is_faulty else epoch)
            for x, y in loader:
                job.backward(x, y)
                (job.step or job.optimizer.step)()
                if is_faulty:
                    schedule.step()
                elif job.step is None:
                    job.optimizer.zero_grad()
                if is_stuck and rank == 0:
                    kept.append(torch.ones(1 << 20))
            if not is_faulty:
                schedule.step()
        if rank == 0:
            weights = (p for group in job.optimizer.param_groups for p in group["params"])
            print("result:", [getattr(p, "_local_tensor", p).tolist() for p in weights])

    program()


@pytest.fixture(scope="module")
def deepspeed_runners(tmp_path_factory):
    journals = tmp_path_factory.mktemp("journals")
    with (
        ProgramRunner(journals, ["deepspeed"]) as recorder,
        ProgramRunner(preload=["deepspeed"]) as bare,
    ):
        yield recorder, bare


def cell(rule, report, healthy):
    if rule in {*report.found, *report.explained} and rule not in healthy.found:
        return "found"
    assert rule in healthy.not_checked, render(report, verbose=True)
    return "not checked"


CASES = [
    pytest.param(name, marks=pytest.mark.xdist_group("deepspeed") if "ZeRO" in name else ())
    for name in STYLES
]


@pytest.mark.parametrize("style", list(tiered(CASES, in_ci=2)))
def test_the_row_in_the_docs(request, tmp_path, style):
    if "ZeRO" in style:
        recorder, bare = request.getfixturevalue("deepspeed_runners")
    else:
        recorder, bare = map(request.getfixturevalue, ("recorder", "bare"))
    kinds = ("healthy", "faulty", "stuck")
    runs = {kind: call_with(recorder, train, tmp_path / kind, style, kind) for kind in kinds}
    expected = call_with(bare, train, tmp_path / "bare", style, "healthy")
    for run in (expected, *runs.values()):
        assert run.status == 0, run.stderr
        assert "tracerec:" not in run.stderr
    healthy = runs["healthy"]
    assert re.findall("result:.*", healthy.stdout) == re.findall("result:.*", expected.stdout) != []
    assert healthy.report.findings == [], render(healthy.report)

    cells = [cell(rule, runs[kind].report, healthy.report) for kind, rule in COLUMNS]
    row = f"| {' | '.join([style, *cells])} |"
    if request.config.option.update_snapshots:
        old = rf"^\| {re.escape(style)} \|.*"
        PAGE.write_text(re.sub(old, row, PAGE.read_text(), flags=re.MULTILINE))
    assert row in PAGE.read_text().splitlines()
