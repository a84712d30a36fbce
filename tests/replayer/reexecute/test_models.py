"""A full step of each kind of model re-executes with the recorded shapes."""

import pytest
import torch
from harness.models import adam, batches, fit, mlp
from harness.ranks import on_ranks, replicate
from harness.runner import ProgramRunner
from torch import nn
from tracerec.replayer.reexecute.interpreter import re_execute
from tracerec.replayer.reexecute.outcome import Result
from tracerec.replayer.reexecute.select_window import select_window
from tracerec.traces.records import events
from tracerec.traces.sources.trace import Trace

# They read values or reach other ranks, or their kernels' workspaces are of another size on meta.
NOT_ON_META = ("aten._local_scalar_dense.", "c10d.")
WORKSPACES = ("aten.mkldnn_rnn_layer",)


def train(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def perceptron():
    model = mlp(dropout=0.1)
    fit(model, adam(model), batches(2))


def convolutional():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5))
    labels = torch.tensor([1, 4])
    train(model, lambda m: nn.functional.cross_entropy(m(torch.randn(2, 3, 8, 8)), labels))


def recurrent():
    train(nn.LSTM(4, 6, num_layers=2), lambda m: m(torch.randn(5, 3, 4))[0].mean())


def language_model(model):
    tokens = torch.randint(32, (2, 8))
    train(model, lambda m: m(tokens, labels=tokens).loss)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    language_model(GPT2LMHeadModel(config))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24}
    language_model(LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes, **heads)))


@on_ranks()
def replicated(rank):
    model = replicate(mlp())
    fit(model, adam(model), batches(2))


@pytest.fixture(scope="module")
def full_recorder(tmp_path_factory):
    journals, preload = tmp_path_factory.mktemp("journals"), ("transformers:GPT2LMHeadModel",)
    with ProgramRunner(journals, preload, full_window=(1, 2)) as recorder:
        yield recorder


# These need a fork server of their own, and two of them import transformers.
@pytest.mark.slow
@pytest.mark.parametrize("program", [perceptron, convolutional, recurrent, gpt2, llama, replicated])
def test_a_full_step_runs_with_its_recorded_shapes(full_recorder, tmp_path, program):
    run = full_recorder.call(program, tmp_path)
    assert run.status == 0, run.stderr
    selected = select_window(Trace([run.path]))
    module, outcome = re_execute(selected)
    counts = outcome.counts
    assert (outcome.result, selected.steps, counts.backward_passes) == (Result.CLEAN, (1, 1), 1)
    assert all(name.startswith(NOT_ON_META) for name in counts.substituted), counts
    assert all(name.startswith(WORKSPACES) for name in counts.adjusted), counts

    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    with torch.enable_grad():
        interpreter.run()
    ran = {node.meta["op"]: value for node, value in interpreter.env.items() if "op" in node.meta}
    ops = [op for op in selected.window.ops if isinstance(ran.get(op.number), torch.Tensor)]
    assert [ran[op.number].shape for op in ops] == [op.outputs[0].shape for op in ops]
    for call in (events.Forward, events.Backward, events.Step):
        assert any(op.within(call) for op in ops)
