"""The allocator is chosen as torch loads, so this takes a process of its own."""

from harness.commands import tracerec, write
from tracerec.traces.records.events import DeviceMemory
from tracerec.traces.sources.trace import Trace


def test_a_capture_under_the_drivers_allocator(tmp_path):
    write(
        tmp_path,
        """
        import torch

        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        model, x = torch.nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad(set_to_none=False)
            model(x).square().mean().backward()
            optimizer.step()

        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            for _ in range(3):
                step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step()
        graph.replay()
        """,
    )
    backend = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    result = tracerec(tmp_path, "run", "--", "python", "train.py", env=backend)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("tracerec:") == 1
    recorded = [e for s in Trace([tmp_path / "trace.zst"]).streams for _, e in s.events()]
    assert any(isinstance(e, DeviceMemory) and e.allocated for e in recorded)
