import json
import random
import tracemalloc

import pytest
import torch
from click.testing import CliRunner
from harness import models
from harness.commands import tracerec
from harness.ranks import on_ranks, replicate
from harness.streams import line, trace_bytes
from hypothesis import given
from hypothesis import strategies as st
from tracerec.cli.commands.replay import replay
from tracerec.replayer.timeline.entries import Entry
from tracerec.replayer.timeline.repeats import Omitted, Repeat, RepeatFolder, lines_of, span_of
from tracerec.traces.format import frames
from tracerec.traces.records import events

RETURN = events.Return()


def shown(path, *options):
    result = CliRunner().invoke(replay, [str(path), *options], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def outline(path, *options):
    """Without the source lines."""
    rows = shown(path, *options).splitlines()
    return [row[: len(row) - len(row.lstrip())] + row.lstrip().split("  ")[0] for row in rows]


def fold(names):
    folder = RepeatFolder(40, 10)
    for name in names:
        folder.add(Entry(name, None))
    return folder.close()


def unfold(pieces):
    for piece in pieces:
        if isinstance(piece, Repeat):
            yield from list(unfold(piece.body)) * piece.times
        else:
            yield from [None] * piece.span if isinstance(piece, Omitted) else [piece.what]


def written(tmp_path, records, **options):
    (tmp_path / "trace.zst").write_bytes(trace_bytes(records, **options))
    return tmp_path / "trace.zst"


def steps(count):
    for step in range(count):
        yield from (events.Step(10, 1, False), RETURN, events.StepEnd(step + 1))


@given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=6), st.integers(1, 5)), max_size=30))
def test_folding_changes_nothing_but_the_length(runs):
    names = "".join(text * times for text, times in runs)
    unfolded = list(unfold(fold(names)))
    assert len(unfolded) == len(names)
    assert all(found in (None, name) for found, name in zip(unfolded, names, strict=True))


def test_a_million_steps_in_cycles_of_cycles_take_a_few_lines():
    epoch = "e" + ("s" * 99 + "v") * 10
    folded = fold("i" + epoch * 1000)
    assert (span_of(folded), lines_of(folded)) == (1_001_001, 7)


def test_what_never_repeats_is_counted_and_not_kept():
    draw = random.Random(0).random
    tracemalloc.start()
    folded = fold(str(draw()) for _ in range(5000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(folded), folded[40]) == (51, Omitted(4950))
    assert peak < 100_000


def plain_loop():
    models.fit(*models.trainable(), models.batches(200))


def test_samples_and_windows_do_not_keep_steps_from_folding(recorder, tmp_path):
    path = recorder.call(plain_loop, tmp_path).path
    calls = ["  SGD.zero_grad()", "  Sequential.forward()", "  backward()", "  SGD.step()"]
    assert outline(path) == [
        "rank 0: finished after 200 steps",
        *("step 0", "  new SGD", *calls),
        *("step 1", *calls),
        "steps 2-199 same as step 1",
    ]
    assert "mse(model(x), y).backward()" in shown(path)


def epochs():
    model, optimizer = models.trainable()
    training, validation = models.loader(10), models.loader(5)
    for _ in range(7):
        models.fit(model, optimizer, training)
        with torch.no_grad():
            for x, _ in validation:
                model(x)


def test_epochs_and_the_calls_in_a_step_fold(recorder, tmp_path):
    path = recorder.call(epochs, tmp_path).path
    rows = outline(path)
    assert [row for row in rows if "step " in row or "steps " in row] == [
        "step 0",
        "steps 1-60: 6 times this cycle of 10 steps",
        "  step 1",
        "  steps 2-9 same as step 1",
        "  step 10",
        "steps 61-69 same as step 1",
        "step 70, with no finished update",
    ]
    start = rows.index("    5 times")
    assert rows[start + 1 : start + 4] == [
        "      next(loader)",
        "      Sequential.forward() without grad",
        "    next(loader) found no more",
    ]
    (timeline,) = json.loads(shown(path, "--format", "json"))["timelines"]
    first, cycle, last = timeline["steps"]
    assert first["calls"][0]["location"]["source"].strip().startswith("return torch.optim.SGD(")
    assert (cycle["times"], cycle["cycle"][1]) == (6, {"first": 2, "last": 9, "same_as": 1})
    assert (last["last"], timeline["unfinished"]["step"]) == (69, 70)


def fails_in_a_closure():
    model = models.mlp()
    optimizer = torch.optim.LBFGS(model.parameters())
    optimizer.step(lambda: model(torch.ones(3, 5)))


def test_a_failure_is_shown_where_it_was_raised(recorder, tmp_path):
    *_, step, forward, uncaught = outline(recorder.call(fails_in_a_closure, tmp_path).path)
    assert step == "  LBFGS.step(closure) raised RuntimeError"
    assert forward == "    Sequential.forward() raised RuntimeError"
    assert uncaught.startswith("  uncaught RuntimeError: ")
    assert "mat1 and mat2 shapes" in uncaught


@on_ranks(3)
def first_rank_evaluates(rank):
    model = replicate(models.mlp())
    models.fit(model, models.sgd(model))
    if rank == 0:
        model.eval()


def test_ranks_that_did_the_same_are_shown_once(recorder, tmp_path):
    path = recorder.call(first_rank_evaluates, tmp_path).path
    rows = outline(path)
    assert [row.partition(":")[0] for row in rows if row.startswith("rank")] == [
        "rank 0",
        "ranks 1-2",
    ]
    assert rows[rows.index("  backward()") + 1] == "    all_reduce()"
    one = shown(path, "--rank", "2")
    assert one.startswith("rank 2: finished")
    assert "state of rank 2" in one


def test_steps_keep_their_numbers_across_a_gap(tmp_path):
    path = written(tmp_path, [*line(10), *steps(40)], per_frame=20)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4] = b"????"
    path.write_bytes(data)
    result = tracerec(tmp_path, "replay", path)
    assert "(events are missing here)" in result.stdout
    assert result.stdout.endswith("-39 same as step 0\n")
    assert "warning: the trace is incomplete" in result.stderr


def test_text_from_the_trace_stays_text(tmp_path):
    path = written(tmp_path, [*line(10, "step()\x1b[2J", file="a\nb.py"), *steps(1)])
    assert r"a\nb.py:10  step()\x1b[2J" in shown(path)


def test_calls_nested_without_end_are_cut_short(tmp_path):
    path = written(tmp_path, [*line(10), *[events.Batch(10, 1)] * 1500])
    assert len(outline(path)) < 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--step", "9"], "rank 0 has no step 9; choose one from 0 to 3"),
        (["--rank", "1"], "the trace has no rank 1; it holds only rank 0"),
        (["--execute", "--parameter", "w"], "not to --execute"),
    ],
)
def test_a_wrong_choice_gets_one_line(tmp_path, options, message):
    result = tracerec(tmp_path, "replay", written(tmp_path, [*line(10), *steps(3)]), *options)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_damage_is_not_taken_for_a_job_that_never_trained(tmp_path):
    path = written(tmp_path, [*line(10), *steps(40)])
    data = path.read_bytes()
    path.write_bytes(data[: data.index(frames.SYNC, 1) + 1])  # only the first frame is whole
    result = tracerec(tmp_path, "replay", path)
    assert result.returncode == 2
    assert "no training is left intact" in result.stderr
