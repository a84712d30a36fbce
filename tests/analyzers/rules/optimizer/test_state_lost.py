import torch
from harness.expect import finds, passes
from harness.models import adam, batches, deep, fit, mlp, mse, sgd, trainable

RULE = "optimizer/state-lost"


@finds(RULE, "Adam", count=2)
def test_rebuilt_every_epoch():
    model = mlp()
    for _ in range(3):
        fit(model, torch.optim.Adam(model.parameters()))  # here


@finds(RULE)
def test_rebuilt_for_every_batch_to_change_the_learning_rate():
    model = mlp()
    for step, (x, y) in enumerate(batches(), 1):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / step, momentum=0.9)  # here
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()


@finds(RULE, "loaded")
def test_rebuilt_after_its_state_was_loaded():
    model, optimizer = trainable(adam)
    fit(model, optimizer)
    resumed = mlp()
    restored = adam(resumed)
    restored.load_state_dict(optimizer.state_dict())
    restored = torch.optim.Adam(resumed.parameters(), lr=1e-4)  # here
    fit(resumed, restored)


@passes(RULE)
def test_resumed_properly():
    model, optimizer = trainable(adam)
    for _ in range(4):
        fit(model, optimizer)
        saved, optimizer = optimizer.state_dict(), adam(model)
        optimizer.load_state_dict(saved)


@passes(RULE)
def test_one_rebuild_at_a_phase_change():
    model = mlp()
    for rate in (0.01, 0.001):
        fit(model, adam(model, rate))


@passes(RULE)
def test_stateless_sgd():
    model = mlp()
    for _ in range(5):
        fit(model, sgd(model))


@passes(RULE)
def test_fresh_model_for_each_fold():
    for _ in range(5):
        fit(*trainable(adam))


@passes(RULE)
def test_one_model_reset_for_each_fold():
    model = mlp()
    for _ in range(5):
        optimizer = adam(model)
        model.body.reset_parameters()
        model.head.reset_parameters()
        fit(model, optimizer)


@passes(RULE)
def test_clients_start_from_the_global_weights():
    server, client = mlp(), mlp()
    for _ in range(5):
        client.load_state_dict(server.state_dict())
        fit(client, adam(client))
        server.load_state_dict(client.state_dict())


@passes(RULE)
def test_rebuilt_as_layers_are_unfrozen():
    model = deep(4).requires_grad_(False)
    for layer in reversed(model):
        layer.requires_grad_()
        fit(model, adam(model))
