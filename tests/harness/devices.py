"""The device that the tests' programs run on. TEST_DEVICE is `cpu`, `cuda` or `stand-in`."""

import os

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
IS_HOST = DEVICE == "cpu"
IS_STAND_IN = DEVICE == "stand-in"
DEVICE_TYPE = "cpu" if IS_HOST else "cuda"

# What a process must import before torch.
PRELOAD = ("standin.device",) if IS_STAND_IN else ()

if DEVICE not in ("cpu", "cuda", "stand-in"):
    raise ValueError(f"TEST_DEVICE is {DEVICE!r}; set it to cpu, cuda or stand-in")


def make_default():
    """Put every new tensor on the device, except where a DataLoader needs the host."""
    import torch
    from torch.utils.data._utils import worker

    randperm, worker_loop = torch.randperm, worker._worker_loop

    def beside_its_generator(*args, generator=None, **options):
        place = {"device": generator.device, "generator": generator} if generator else {}
        return randperm(*args, **place | options)

    def on_the_host(*args):
        torch.set_default_device(None)
        worker_loop(*args)

    torch.randperm, worker._worker_loop = beside_its_generator, on_the_host
    torch.set_default_device("cuda")
