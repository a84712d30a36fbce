from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Location
from ....replayer.state.definitions import mask_of
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.ops import Op
from ....traces.records import events, ops
from ...engine import messages
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class SavedTensorOverwritten(Rule):
    """A tensor that backward needs was changed in place after the forward saved it.

    Many ops save their input or output by reference. `+=`, an indexed assignment or an
    `inplace=True` activation then destroys the value. torch notices only at backward, and does not
    say who wrote. A write through `.data` it never notices, and the gradients are silently wrong.

    ## Example

    ```python
    features = torch.relu(self.conv(x))
    features += x
    ```

    Use instead:

    ```python
    features = torch.relu(self.conv(x))
    features = features + x
    ```

    ## Limits

    The writer's line is known inside an op window, as on the first trips through any path.
    Otherwise the finding names the op that saved the tensor, and the `--ops` that would record the
    rest. A silent write is seen only inside a window, and only if a sample of the values changed.
    One that a module makes to its own buffer may be a running statistic, and gets a note. Up to
    torch 2.9, saved tensors are not read once the job has used a saved-tensor hook, as
    non-reentrant checkpointing does.
    """

    probes = ("backward",)
    reads_gradients = False

    def on_backward(self, backward: BackwardPass) -> None:
        failure = backward.call.failure
        if failure is None:
            for saved in backward.saved:
                writer = _writer(backward, saved, silent=True)
                if writer is not None and not saved.stepped and not _is_statistic(saved):
                    self.report(writer.event.stack, self._describe(backward, saved, writer))
                    return
        elif torch_errors.is_overwritten_tensor(failure):
            outdated = [saved for saved in backward.saved if saved.outdated]
            written = [(s, w) for s in outdated if (w := _writer(backward, s, silent=False))]
            first, writer = written[0] if written else (next(iter(outdated), None), None)
            self.report(backward.call.event.stack, self._describe(backward, first, writer))

    def _describe(
        self, backward: BackwardPass, saved: events.SavedTensor | None, writer: Op | None
    ) -> RawFinding:
        state, failure = self.state, backward.call.failure
        what, clues = "a tensor", []
        at: Location = backward.call
        if saved is not None:
            what = f"a tensor {list(saved.shape)}"
            if saved.parameter is not None:
                what = state.parameters.with_shape(saved.parameter)
            stack = state.definitions.stack(saved.stack)
            at = Location(stack or at.stack, backward.call.step, 0)
            clues.append(
                RawEvidence(at, f"{messages.node_name(saved.node)} saved {what} for backward")
            )
        if writer is not None:
            at, how = writer, "in place" if failure else "through .data, which torch does not check"
            clues.append(RawEvidence(writer, f"{writer.name} overwrote it {how}"))
            message = f"{writer.name} overwrote {what} that backward needs"
            fix = "compute a new tensor here (x = x + y, not x += y), or write to a clone"
        else:
            message = f"{what} that backward needs was overwritten after it was saved here"
            fix = f"look for an in-place op on it; {messages.rerun_with_ops(backward.call.step)}"
        outcome = f"raised {formatting.quote(failure)}" if failure else "used the new values"
        clues.append(RawEvidence(backward.call, f"backward {outcome}"))
        severity = Severity.ERROR if failure else Severity.WARNING
        if failure is None:
            message += ", so its gradients are wrong"
            if saved is not None and writer is not None and _is_buffer(backward, saved, writer):
                severity = Severity.NOTE
        parameters = mask_of([saved.parameter if saved else None])
        return RawFinding(severity, message, at, clues, fix, parameters, failure)


def _writer(backward: BackwardPass, saved: events.SavedTensor, silent: bool) -> Op | None:
    window = backward.window
    tensor = window.tensors.get(saved.tensor) if window and saved.tensor is not None else None
    if window is None or tensor is None or (silent and saved.op is None):
        return None
    later = [op for op in window.writers(tensor) if saved.op is None or op.number > saved.op]
    if not silent:
        counted = [op for op in later if not op.digests] or later
        return next(iter(counted if saved.op is not None else counted[::-1]), None)
    for op in later:
        target = window.tensors.get(op.event.writes[0])
        if len(set(op.digests.values())) > 1 and target and _overlap(target, tensor):
            # A value that is put back before backward does no harm.
            restored = later[-1].digests.get(events.AFTER_WRITE) == op.digests[events.BEFORE_WRITE]
            return None if restored or _is_in_custom_function(op) else op
    return None


def _overlap(one: ops.Tensor, other: ops.Tensor) -> bool:
    """Surely, that is. Views whose elements interleave may or may not."""
    if (one.offset, one.shape, one.stride) == (other.offset, other.shape, other.stride):
        return True
    (start, end, dense), (other_start, other_end, other_dense) = _span(one), _span(other)
    return (dense or other_dense) and start < other_end and other_start < end


def _span(tensor: ops.Tensor) -> tuple[int, int, bool]:
    length, elements = 1, 1
    for size, stride in zip(tensor.shape, tensor.stride, strict=False):
        length, elements = length + (size - 1) * stride, elements * size
    return tensor.offset, tensor.offset + length, length == elements


def _is_in_custom_function(op: Op) -> bool:
    """Its author knows what its backward expects."""
    return any(site.module == "torch.autograd.function" for site in op.stack)


def _is_statistic(saved: events.SavedTensor) -> bool:
    """Batch norm saves its running statistics, and in training mode never reads them."""
    return "BatchNorm" in saved.node and len(saved.shape) == 1 and saved.parameter is None


def _is_buffer(backward: BackwardPass, saved: events.SavedTensor, writer: Op) -> bool:
    window = backward.window
    assert window is not None
    storage = window.tensors[writer.event.writes[0]].storage
    makers = (op for op in window.ops if all(use.tensor.storage != storage for use in op.inputs))
    is_new = any(output.storage == storage for op in makers for output in op.outputs)
    return saved.parameter is None and not is_new
