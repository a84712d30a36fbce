"""What the recorder knows about training libraries other than torch. It imports none of them."""

import functools
from types import CodeType
from typing import Any

# The libraries whose version is recorded, if the job has imported them.
VERSIONED = (
    "torch",
    "numpy",
    "accelerate",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
    "opacus",
    "peft",
    "torchmetrics",
    "transformers",
)


def path_to_wrapped_sampler(sampler: object) -> tuple[str, ...]:
    """Return the attributes that lead from a library's sampler to the user's, if it hides one."""
    is_lightning_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper"
    return ("dataset", "_sampler") if is_lightning_wrapper else ()


def is_partition(attributes: dict[str, Any]) -> bool:
    """Return whether a tensor with these attributes is a flat partition of ZeRO 3."""
    return "ds_id" in attributes and "ds_tensor" not in attributes


def moves_weights(code: CodeType) -> bool:
    """Return whether this is a wrapper's code that gathers weights, or sends buffers to peers."""
    is_fsdp2 = "distributed/fsdp/_fully_shard/" in code.co_filename
    return is_fsdp2 or code.co_name == "_distributed_broadcast_coalesced"


def total_steps_of(lr_lambda: object) -> Any:
    """Return the length of a transformers schedule, which is a `LambdaLR` over a partial."""
    if type(lr_lambda) is functools.partial:
        return lr_lambda.keywords.get("num_training_steps")
    return None


# These know `random.seed` and `numpy.random.seed` by the objects that they found when they were
# imported, and could not compile a call of a later replacement.
COMPILE_SEED_FUNCTIONS = ("numba",)
