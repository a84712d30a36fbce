"""Each way of starting a job is recorded, with no change to its code."""

import pytest
from harness.commands import TORCHRUN, as_json, free_port, places, tracerec, write

FAULTY = """
    import os
    import sys
    import torch
    import torch.distributed as dist

    def train(rank=None):
        if rank is not None:
            store = "file://" + os.path.abspath("store")
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
        elif "RANK" in os.environ:
            dist.init_process_group("gloo")
        model = torch.nn.Linear(2, 1)
        if dist.is_initialized():
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            model(torch.randn(3, 2)).square().sum().backward()
            optimizer.step()  # here
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train, nprocs=2) if "spawn" in sys.argv else train()
"""


def assert_diagnosed(folder, line, ranks):
    report = as_json(folder, "analyze")
    assert places(report) == [("optimizer/stale-gradient", "train.py", line)]
    assert report["findings"][0]["ranks"] == list(range(ranks))
    assert report["complete"]
    assert as_json(folder, "info")["ranks"] == ranks


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        (("python", "train.py"), 1),
        pytest.param(("python", "-m", "train"), 1, marks=pytest.mark.slow),
        pytest.param(("python", "train.py", "spawn"), 2, marks=pytest.mark.slow),
        pytest.param((*TORCHRUN, "train.py"), 2, marks=pytest.mark.slow),
    ],
    ids=["python", "module", "spawn", "torchrun"],
)
def test_launcher(tmp_path, command, ranks):
    line = write(tmp_path, FAULTY)
    tracerec(tmp_path, "run", "--", *command)
    assert_diagnosed(tmp_path, line, ranks)


@pytest.mark.slow
def test_accelerate_launch(tmp_path):
    line = write(tmp_path, FAULTY)
    options = ["--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    options.append(f"--main_process_port={free_port()}")
    tracerec(tmp_path, "run", "--", "accelerate", "launch", *options, "train.py")
    assert_diagnosed(tmp_path, line, 2)


@pytest.mark.slow
def test_lightnings_own_subprocesses(tmp_path):
    line = write(
        tmp_path,
        """
        import lightning
        import torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                self.manual_backward(self.layer(batch).square().sum())
                self.optimizers().step()  # here

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(24, 2), batch_size=2))
        """,
    )
    tracerec(tmp_path, "run", "--", "python", "train.py", env={"MASTER_ADDR": "127.0.0.1"})
    assert_diagnosed(tmp_path, line, 2)
