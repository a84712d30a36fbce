import pytest
import torch
from harness.expect import finds, notes, passes
from harness.models import adam, batches, fit, mlp, mse
from torch import nn
from torch.utils.checkpoint import checkpoint

RULE = "autograd/no-gradient"


@finds(RULE, "refine.body.weight")
def test_block_is_skipped():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.predict = mlp()
            self.refine = mlp(inputs=1)  # here

        def forward(self, x):
            return self.predict(x)

    model = Model()
    fit(model, adam(model))


@finds(RULE, "norm.weight")
def test_result_is_not_assigned():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(4)  # here
            self.head = nn.Linear(4, 1)

        def forward(self, x):
            self.norm(x)
            return self.head(x)

    model = Model()
    fit(model, adam(model))


@finds(RULE, "reentrant", "0.body.weight")
def test_reentrant_checkpoint_on_plain_input():
    model = nn.ModuleList([mlp(outputs=4), mlp()])
    optimizer = adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        hidden = checkpoint(model[0], x, use_reentrant=True)  # here
        mse(model[1](hidden), y).backward()
        optimizer.step()


@finds(RULE, "argmax")
def test_router_is_detached_by_argmax():
    router, expert = nn.Linear(4, 2), mlp(outputs=2)
    optimizer = adam(nn.ModuleList([router, expert]))
    for x, y in batches():
        optimizer.zero_grad()
        chosen = router(x).argmax(1, keepdim=True)  # here
        mse(expert(x).gather(1, chosen), y).backward()
        optimizer.step()


@passes(RULE)
def test_idle_expert():
    experts = nn.ModuleList([mlp() for _ in range(3)])
    optimizer = adam(experts)
    for x, y in batches():
        optimizer.zero_grad()
        mse(experts[0](x) + experts[1](x), y).backward()
        optimizer.step()


@passes(RULE)
def test_alternating_heads():
    trunk, heads = mlp(outputs=4), [mlp(), mlp()]
    optimizer = adam(nn.ModuleList([trunk, *heads]))
    for step, (x, y) in enumerate(batches()):
        optimizer.zero_grad()
        mse(heads[step // 8](trunk(x)), y).backward()
        optimizer.step()


@passes(RULE)
def test_checkpointing_that_works():
    model = nn.ModuleList([mlp(outputs=4), mlp(outputs=4, dropout=0.2), mlp()])
    optimizer = adam(model)
    for x, y in batches():
        optimizer.zero_grad()
        hidden = checkpoint(model[0], x, use_reentrant=False)
        mse(model[2](checkpoint(model[1], hidden, use_reentrant=True)), y).backward()
        optimizer.step()


@passes(RULE)
def test_template_of_an_encoder():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.encoder = nn.TransformerEncoder(self.layer, 2)

        def forward(self, x):
            return self.encoder(x).sum(1, keepdim=True)

    model = Model()
    fit(model, adam(model))


@pytest.mark.libraries
@notes(RULE, "pooler", "a library built them")
def test_unused_part_of_a_library_model():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))  # here
    optimizer = adam(model)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randint(9, (2, 5))).last_hidden_state.square().mean().backward()
        optimizer.step()
