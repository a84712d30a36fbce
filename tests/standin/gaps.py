"""The tests that cannot run on the stand-in, each with what the stand-in lacks."""

GAPS = {
    "test_step_failed::test_adam_meets_a_sparse_gradient": "sparse tensors",
    "test_cuda_allocators::test_a_capture_under_the_drivers_allocator": "cudaMallocAsync",
    "test_cuda_faults::test_a_device_side_assert_breaks_no_probe": "asserts in kernels",
    "test_cuda_transparency::test_compilation_with_cuda_graphs": "Triton",
    "test_cuda_transparency::test_training_on_the_host_starts_no_context": "CUDA contexts",
    "test_nccl::test_a_hang_under_torchrun": "NCCL's flight recorder",
}
