import torch
import torch.distributed as dist
from harness.expect import does_not_check, finds, passes
from harness.ranks import on_ranks

RULE = "distributed/send-mismatch"


@finds(RULE, "rank 0 sent float32 [3]", "rank 1 expected float32 [4]", severity="warning")
@on_ranks()
def test_the_last_message_is_shorter(rank):
    for step in range(100):
        if rank == 0:
            dist.send(torch.ones(3 if step == 99 else 4), 1)
        else:
            dist.recv(torch.empty(4), 0)  # here


@finds(RULE, "wait for each other", "waited", crashes=True)
@on_ranks(hangs=True)
def test_both_receive_first(rank):
    value = torch.ones(4)
    dist.recv(value, 1 - rank)  # here
    dist.send(value, 1 - rank)


@finds(RULE, "rank 1 expected", "rank 0 never sent", crashes=True)
@on_ranks(3, hangs=True)
def test_the_first_of_three_stages_stops_early(rank):
    value = torch.ones(4)
    for step in range(6):
        if rank == 0 and step == 4:  # here
            break
        if rank > 0:
            dist.recv(value, rank - 1)
        if rank < 2:
            dist.send(value, rank + 1)


@passes(RULE)
@on_ranks()
def test_a_ring_of_changing_sizes_and_objects(rank):
    for size in range(1, 9):
        work = dist.isend(torch.ones(size), 1 - rank)
        dist.recv(torch.empty(size), 1 - rank)
        work.wait()
    dist.send_object_list(["text"], 1) if rank == 0 else dist.recv_object_list([None], 0)


@does_not_check(RULE, "any source")
@on_ranks()
def test_any_source(rank):
    dist.recv(torch.empty(2, device="cpu")) if rank else dist.send(torch.ones(2, device="cpu"), 1)
