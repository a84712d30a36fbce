"""Torch's error messages are classified in the same way before and after scrubbing."""

import pytest
from tracerec.analyzers.scrub import free_text
from tracerec.replayer import torch_errors
from tracerec.replayer.state.calls import Failure
from tracerec.replayer.torch_errors import Phrase

PEER_CLOSED = (
    "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer "
    "[127.0.0.1]:41234"
)
TIMED_OUT = (
    "[/pytorch/third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting "
    "4000ms for recv operation to complete"
)
CUDA_OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.11 GiB of "
    "which 1.02 GiB is free. Of the allocated memory 70.21 GiB is allocated by PyTorch, and "
    "512.00 MiB is reserved by PyTorch but unallocated."
)
OVERWRITTEN = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: [torch.FloatTensor [8, 4]], which is output 0 of ReluBackward0, is at version 1; "
    "expected version 0 instead."
)
MESSAGES = {
    Phrase.DISTRIBUTED: [PEER_CLOSED],
    Phrase.LOST_PEER: [PEER_CLOSED],
    Phrase.TIMED_OUT: [TIMED_OUT],
    Phrase.BACKEND_FAILED: [PEER_CLOSED, TIMED_OUT],
    Phrase.UNFINISHED_REDUCTION: [
        "Expected to have finished reduction in the prior iteration before starting a new one."
    ],
    Phrase.OUT_OF_MEMORY: [
        CUDA_OUT_OF_MEMORY,
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000000 bytes.",
    ],
    Phrase.ALLOCATION_SIZE: [CUDA_OUT_OF_MEMORY],
    Phrase.ALLOCATED: [CUDA_OUT_OF_MEMORY],
    Phrase.UNALLOCATED: [CUDA_OUT_OF_MEMORY],
    Phrase.DEVICE_NAME: [CUDA_OUT_OF_MEMORY, "HIP out of memory.", "MPS backend out of memory"],
    Phrase.DEVICE_FAILED: ["CUDA error: device-side assert triggered"],
    Phrase.DEVICE_MISUSED: [
        "Expected all tensors to be on the same device, but found at least two devices, cuda:0 "
        "and cpu!"
    ],
    Phrase.BAD_VALUE: ["index out of range in self", "Target 10 is out of bounds."],
    Phrase.OVERWRITTEN: [OVERWRITTEN],
    Phrase.OVERWRITTEN_TENSOR: [OVERWRITTEN, OVERWRITTEN.replace("Backward0", "")],
    Phrase.FREED_GRAPH: [
        "Trying to backward through the graph a second time (or directly access saved tensors "
        "after they have already been freed)."
    ],
    Phrase.NO_GRAPH: ["element 0 of tensors does not require grad and does not have a grad_fn"],
    Phrase.BACKWARD_REFUSED: [
        "grad can be implicitly created only for scalar outputs",
        "Found dtype Double but expected Float",
        "derivative for aten::floor_divide is not implemented",
    ],
    Phrase.UNSCALED_TWICE: [
        "unscale_() has already been called on this optimizer since the last update()."
    ],
    Phrase.UNSCALED_AFTER_STEP: ["unscale_() is being called after step()."],
    Phrase.STEPPED_TWICE: ["step() has already been called since the last update()."],
    Phrase.UPDATE_WITHOUT_STEP: ["No inf checks were recorded prior to update."],
    Phrase.NOTHING_TO_UNSCALE: ["No inf checks were recorded for this optimizer."],
    Phrase.NEVER_SCALED: [
        "Attempted step but _scale is None.  This may indicate your script did not use "
        "scaler.scale(loss or outputs) earlier in the iteration."
    ],
    Phrase.HALF_GRADIENTS: ["Attempting to unscale FP16 gradients."],
}


@pytest.mark.parametrize("phrase", Phrase, ids=lambda phrase: phrase.name)
def test_a_phrase_matches_alike_after_scrubbing(phrase):
    for message in MESSAGES[phrase]:
        before, after = phrase.search(message), phrase.search(free_text.message(message))
        assert before
        assert after
        assert (after[0], after.groups()) == (before[0], before.groups())


@pytest.mark.parametrize(
    ("type_name", "message", "is_external"),
    [
        ("RuntimeError", PEER_CLOSED, True),
        ("RuntimeError", TIMED_OUT, True),
        ("torch.distributed.DistStoreError", "Socket Timeout", True),
        ("MemoryError", "", True),
        ("KeyboardInterrupt", "", True),
        ("RuntimeError", OVERWRITTEN, False),
        ("TimeoutError", "the download timed out", False),
    ],
)
def test_an_external_failure_is_told_from_the_jobs_own(type_name, message, is_external):
    for form in (message, free_text.message(message)):
        assert torch_errors.is_external(Failure((), 0, 0, type_name, form, 0, None)) is is_external
