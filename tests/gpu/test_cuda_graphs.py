"""A graph's replay makes no Python call, so the rules say that they could not see it."""

import torch
from harness.expect import does_not_check, finds, passes
from harness.models import adam, device_batches, fit, mlp, mse
from tracerec.traces.records.events import GraphReplay

HIDDEN = "the replay of a CUDA graph"


def captured(work):
    """Warm up on a side stream, as CUDA requires, and capture `work(model, optimizer, x, y)`."""
    model, data = mlp().cuda(), device_batches(4)
    optimizer, stream = adam(model, fused=True, capturable=True), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        fit(model, optimizer, data[:3])
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work(model, optimizer, *data[3])
    return graph, model, optimizer, data[3][0]


def forward_and_backward(model, optimizer, x, y):
    mse(model(x), y).backward()


def whole_step(model, optimizer, x, y):
    mse(model(x), y).backward()
    optimizer.step()


@torch.no_grad()
def inference(model, optimizer, x, y):
    model(x)


@does_not_check("optimizer/stale-gradient", HIDDEN)
def test_forward_and_backward_are_replayed_and_the_step_is_eager():
    graph, _, optimizer, x = captured(forward_and_backward)
    for _ in range(40):
        x.normal_()
        graph.replay()
        optimizer.step()


def replays_whole_steps():
    graph, *kept = captured(whole_step)
    for _ in range(60):
        graph.replay()
    return kept


def test_nothing_about_training_passes_under_a_replayed_step(recorder, tmp_path):
    run = recorder.call(replays_whole_steps, tmp_path)
    assert (run.status, run.report.findings) == (0, []), run.stderr
    assert run.report.passed == ["memory/out-of-memory", "run/crashed", "run/stalled"]
    assert len(run.events(GraphReplay)) == 60  # each is movement, for `--timeout`


@finds("autograd/non-finite", "while a CUDA graph was replayed")
def test_a_nan_inside_a_replay():
    graph, *torch.kept_until_exit = captured(whole_step)
    torch.kept_until_exit[-1].fill_(float("nan"))
    graph.replay()  # here


@finds("optimizer/stale-gradient")
def test_a_graph_for_inference_hides_no_gradient():
    graph, model, optimizer, _ = captured(inference)
    for x, y in device_batches(12):
        graph.replay()
        mse(model(x), y).backward()
        optimizer.step()  # here


@passes("optimizer/stale-gradient")
def test_graphed_layers_in_an_eager_loop():
    data = device_batches(12)
    model = torch.cuda.make_graphed_callables(mlp().cuda(), (data[0][0].clone(),))
    fit(model, adam(model), data)
