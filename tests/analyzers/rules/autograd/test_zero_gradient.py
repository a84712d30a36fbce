import torch
from harness.expect import finds, notes, passes
from harness.models import adam, batches, fit, mlp, mse, trainable
from torch import nn

RULE = "autograd/zero-gradient"


@finds(RULE, "body.weight", "round has a derivative of zero")
def test_a_quantizer_without_a_straight_through_gradient():
    model, optimizer = trainable(adam)
    for x, y in batches():
        optimizer.zero_grad()
        codes = torch.round(4 * model.body(x))  # here
        mse(model.head(codes), y).backward()
        optimizer.step()


@finds(RULE, "a softmax over one element")
def test_a_softmax_over_the_wrong_axis_under_weight_decay():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x).softmax(1), y).backward()  # here
        optimizer.step()


@finds(RULE, "they all start at zero")
def test_a_network_of_zeros():
    first = nn.Linear(4, 8)  # here
    model = nn.Sequential(first, nn.Tanh(), nn.Linear(8, 1))
    for weight in model.parameters():
        nn.init.zeros_(weight)
    fit(model, adam(model), batches())


@finds(RULE, "the loss is flat")
def test_a_clamp_that_always_saturates():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x).clamp(min=50), y).backward()  # here
        optimizer.step()


@notes(RULE, "multiplied by 0")
def test_a_term_whose_weight_is_still_zero():
    model, auxiliary = mlp(), nn.Linear(4, 1)
    optimizer = adam(nn.ModuleList([model, auxiliary]))
    for x, y in batches():
        optimizer.zero_grad()
        (mse(model(x), y) + 0.0 * mse(auxiliary(x), y)).backward()  # here
        optimizer.step()


@passes(RULE)
def test_a_straight_through_quantizer_after_a_large_table():
    model, table = mlp(), nn.Embedding(5000, 4)
    optimizer = adam(nn.ModuleList([model, table]))
    for _, y in batches():
        optimizer.zero_grad()
        rows = table(torch.arange(1, 9))
        mse(model(rows + (rows.round() - rows).detach()), y).backward()
        optimizer.step()


@passes(RULE)
def test_a_custom_function_that_rounds():
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, slope: slope)

    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        mse(model.head(Round.apply(model.body(x))), y).backward()
        optimizer.step()


@passes(RULE)
def test_a_last_layer_that_starts_at_zero():
    model = mlp()
    nn.init.zeros_(model.head.weight)
    fit(model, adam(model), batches())


@passes(RULE)
def test_tables_of_biases_that_start_at_zero():
    users, items = tables = nn.ModuleList(nn.Embedding(5000, 1) for _ in range(2))
    for weight in tables.parameters():
        nn.init.zeros_(weight)
    optimizer, rows = adam(tables), torch.arange(1, 9)
    for _, y in batches():
        optimizer.zero_grad()
        mse(users(rows) + items(rows), y).backward()
        optimizer.step()
