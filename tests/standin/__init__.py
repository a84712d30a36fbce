"""A stand-in for a GPU: host memory, registered as the "cuda" device of a CPU-only torch.

`docs/gpus.md` says what it reproduces and what it lacks.
"""
