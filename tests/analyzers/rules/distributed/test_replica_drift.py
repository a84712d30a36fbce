import pytest
import torch
import torch.distributed as dist
from harness import parallel
from harness.devices import DEVICE_TYPE
from harness.expect import does_not_check, finds, notes, passes
from harness.models import adam, batches, clip, fit, mlp, mse, sgd
from harness.ranks import fsdp_on_cpu, on_ranks, replicate
from torch.distributed.device_mesh import init_device_mesh

RULE = "distributed/replica-drift"

KEPT = []  # until the process ends


@finds(RULE, "learning rates differ")
@on_ranks()
def test_scheduler_steps_on_one_rank(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(4):
        fit(model, optimizer)
        if rank == 0:
            scheduler.step()  # here


@finds(RULE, "rank 0 loaded weights", "body.weight")
@on_ranks()
def test_checkpoint_loaded_on_one_rank(rank):
    model = replicate(mlp())
    if rank == 0:
        model.module.load_state_dict(mlp().state_dict())  # here
    fit(model, sgd(model))


@finds(RULE, "head.weight")
@on_ranks()
def test_hand_written_replicas_start_apart(rank):
    torch.manual_seed(rank)
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        mse(model(x), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()  # here


@finds(RULE, "at step 32 they were equal", step=64)
@on_ranks()
def test_noise_from_each_ranks_own_generator_begins_late(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(70)):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        for parameter in model.parameters() if step > 40 else ():
            parameter.grad += 0.01 * torch.randn_like(parameter)
        optimizer.step()  # here


@passes(RULE)
@on_ranks()
def test_per_rank_buffers_and_a_sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = replicate(mlp(norm=True), broadcast_buffers=False)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(3):
        fit(model, optimizer)
        scheduler.step()


@does_not_check(RULE, "no weight was found to have a copy")
@on_ranks()
def test_shards_of_a_hand_written_tensor_parallel_layer(rank):
    data = batches()
    torch.manual_seed(rank)
    shard = mlp()
    optimizer = adam(shard)
    for x, y in data:
        optimizer.zero_grad()
        part = shard(x)
        total = part.detach().clone()
        dist.all_reduce(total)
        mse(part + (total - part).detach(), y).backward()
        dist.all_reduce(clip(shard, float("inf")))
        optimizer.step()


def drifts(rank, count):
    model = replicate(mlp())
    fit(model, sgd(model, lr=0.05 if 2 * rank < count else 0.01), batches(10))
    dist.barrier()


@on_ranks(start=lambda count: init_device_mesh(DEVICE_TYPE, (count,)))
def started_by_a_device_mesh(rank):
    drifts(rank, 2)


@on_ranks(4, environment=lambda rank: {"TORCHELASTIC_RESTART_COUNT": str(rank // 2)})
def only_one_host_counted_the_restart(rank):
    drifts(rank, 4)


@pytest.mark.parametrize("program", [started_by_a_device_mesh, only_one_host_counted_the_restart])
def test_ranks_are_compared_however_they_were_launched(recorder, tmp_path, program):
    run = recorder.call(program, tmp_path)
    assert [finding.rule for finding in run.errors_and_warnings] == [RULE], run.stderr


@finds(RULE, "scale started equal", "not reduced", severity="warning")
@on_ranks()
def test_a_parameter_that_the_wrapper_never_knew(rank):
    model, loss = replicate(mlp()), torch.nn.ParameterDict({"scale": torch.ones(2)})
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], 0.05)
    for x, y in batches(6):
        optimizer.zero_grad()
        mse(model(x) * loss["scale"].mean(), y).backward()  # here
        optimizer.step()


@notes(RULE, "told to ignore")
@on_ranks()
def test_a_head_that_is_declared_local(rank):
    model = mlp()
    model._ddp_params_and_buffers_to_ignore = ["head.weight", "head.bias"]
    model = replicate(model)
    optimizer = sgd(model)
    for x, y in batches(6):
        optimizer.zero_grad()
        mse(model(x), y).backward()  # here
        optimizer.step()


@finds(RULE, "head.bias", "not its inputs", "the seed was 1 on one rank and 2")
@on_ranks()
def test_tensor_parallel_ranks_draw_their_own_inputs(rank):
    job = parallel.tensor_parallel(0.01)
    torch.manual_seed(1 + rank)
    for x, y in batches(6):
        job.optimizer.zero_grad()
        mse(job.model(x), y).backward()  # here
        job.optimizer.step()


@fsdp_on_cpu
@finds(RULE, "rank 0 and rank 2", "rank 2 loaded weights", step=5)
@on_ranks(4)
def test_one_replica_of_hybrid_shards_loads_weights(rank):
    job = parallel.hybrid(0.01)
    start = {name: tensor * 2 for name, tensor in job.model.state_dict().items()}
    fit(job.model, job.optimizer, batches(5))
    if rank == 2:
        job.model.load_state_dict(start)  # here
    fit(job.model, job.optimizer, batches(5))


@finds(RULE, "thrown away")
@on_ranks()
def test_a_flat_copy_is_reduced_and_dropped(rank):
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(6):
        optimizer.zero_grad()
        mse(model(x + rank), y).backward()
        dist.all_reduce(torch.cat([p.grad.flatten() for p in model.parameters()]))  # here
        optimizer.step()


@finds(RULE, "written outside the optimizer's step")
@on_ranks()
def test_one_rank_clamps_its_weights(rank):
    model = replicate(mlp())
    optimizer = sgd(model)
    for pair in batches(6):
        fit(model, optimizer, [pair])
        if rank == 0:
            model.module.body.weight.data.clamp_(-0.1, 0.1)  # here


@does_not_check(RULE, "may be experts")
@on_ranks()
def test_experts_that_start_alike(rank):
    expert, trunk = mlp(), replicate(mlp(outputs=4))
    optimizer = torch.optim.SGD([*trunk.parameters(), *expert.parameters()], 0.05)
    for x, y in batches(6):
        optimizer.zero_grad()
        dist.all_to_all_single(tokens := torch.empty_like(x), x)
        mse(expert(trunk(x) + tokens), y).backward()
        optimizer.step()


@does_not_check(RULE, "only after their last shared sample")
@on_ranks()
def test_one_rank_exports_other_weights_at_the_end(rank):
    model = replicate(mlp())
    fit(model, optimizer := sgd(model), batches(10))
    if rank == 0:
        model.module.load_state_dict(mlp().state_dict())
    KEPT.append((model, optimizer))


@does_not_check(RULE, "no weight was found to have a copy")
@on_ranks()
def test_a_sweep_from_one_broadcast_start(rank):
    model = mlp()
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    fit(model, sgd(model, lr=0.01 * (1 + rank)))
