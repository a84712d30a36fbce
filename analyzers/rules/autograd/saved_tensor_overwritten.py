"""Finds the in-place op that changed a tensor after the forward had saved it for backward."""

from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Location
from ....replayer.state.definitions import mask_of
from ....replayer.state.op_window import BackwardPass
from ....replayer.state.ops import Op
from ....traces.records import events, ops
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule


class SavedTensorOverwritten(Rule):
    """A tensor that backward needs was changed in place after the forward saved it.

    Many ops save their input or output by reference. `+=`, an indexed assignment or an
    `inplace=True` activation then destroys the saved value. torch notices only during backward, and
    does not say which line wrote to the tensor. It never notices a write through `.data`, and the
    gradients are then silently wrong.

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

    - The line that wrote is known inside an op window, as in the first iterations of any code path.
      Otherwise the finding names the op that saved the tensor, and the `--ops` that would record
      the rest.
    - A write through `.data` is seen only inside an op window, and only if a sample of the values
      changed. One that a module makes to its own buffer may update a running statistic, and gets a
      note.
    - Up to torch 2.9, saved tensors are not read once the job has used a saved-tensor hook, as
      non-reentrant checkpointing does.
    """

    needs = (Fact.BACKWARDS, Fact.SAVED_TENSORS, Fact.OPS)

    def on_backward(self, backward: BackwardPass) -> None:
        failure = backward.call.failure
        if failure is None:
            for saved in backward.saved:
                writer = _silent_writer(backward, saved)
                if writer is not None and not saved.stepped and not _is_running_statistic(saved):
                    self.report(writer.event.stack, self._describe(backward, saved, writer))
                    return
        elif torch_errors.is_overwritten_tensor(failure):
            outdated = [saved for saved in backward.saved if saved.outdated]
            written = [(s, w) for s in outdated if (w := _detected_writer(backward, s))]
            first, writer = written[0] if written else (next(iter(outdated), None), None)
            self.report(backward.call.event.stack, self._describe(backward, first, writer))

    def _describe(
        self, backward: BackwardPass, saved: events.SavedTensor | None, writer: Op | None
    ) -> RawFinding:
        state, failure = self.state, backward.call.failure
        what, evidence = "a tensor", []
        at: Location = backward.call
        if saved is not None:
            what = f"a tensor {list(saved.shape)}"
            if saved.parameter is not None:
                what = state.parameters.with_shape(saved.parameter)
            stack = state.definitions.stack(saved.stack)
            at = Location(stack or at.stack, backward.call.step, 0)
            evidence.append(
                RawEvidence(at, f"{messages.node_name(saved.node)} saved {what} for backward")
            )
        if writer is not None:
            at, how = writer, "in place" if failure else "through .data, which torch does not check"
            evidence.append(RawEvidence(writer, f"{writer.name} overwrote it {how}"))
            message = f"{writer.name} overwrote {what} that backward needs"
            fix = "compute a new tensor here (x = x + y, not x += y), or write to a clone"
        else:
            message = f"{what} that backward needs was overwritten after it was saved here"
            fix = f"look for an in-place op on it; {messages.rerun_with_ops(backward.call.step)}"
        outcome = f"raised {formatting.quote(failure)}" if failure else "used the new values"
        evidence.append(RawEvidence(backward.call, f"backward {outcome}"))
        severity = Severity.ERROR if failure else Severity.WARNING
        if failure is None:
            message += ", so its gradients are wrong"
            if saved is not None and writer is not None and _is_buffer(backward, saved, writer):
                severity = Severity.NOTE
        parameters = mask_of([saved.parameter if saved else None])
        return RawFinding(severity, message, at, evidence, fix, parameters, failure)


def _writes_since_saved(backward: BackwardPass, saved: events.SavedTensor) -> list[Op]:
    """Return the ops that wrote to the tensor's storage after it was saved, where that is known."""
    window = backward.window
    if window is None or saved.tensor is None or saved.tensor not in window.tensors:
        return []
    writers = window.writers(window.tensors[saved.tensor])
    return [op for op in writers if saved.op is None or op.number > saved.op]


def _detected_writer(backward: BackwardPass, saved: events.SavedTensor) -> Op | None:
    """Return the op whose write made torch's version check fail."""
    writes = _writes_since_saved(backward, saved)
    # The recorder samples values only around writes that the version counter misses.
    versioned = [op for op in writes if not op.digests] or writes
    if not versioned:
        return None
    # If the op that saved the tensor is unknown, only the last write surely came after it.
    return versioned[0] if saved.op is not None else versioned[-1]


def _silent_writer(backward: BackwardPass, saved: events.SavedTensor) -> Op | None:
    """Return the op that changed the saved values without torch noticing."""
    window = backward.window
    if window is None or saved.op is None or saved.tensor is None:
        return None
    writes = _writes_since_saved(backward, saved)
    for op in writes:
        target = window.tensors.get(op.event.writes[0])
        changed_values = len(set(op.digests.values())) > 1
        if changed_values and target and _surely_overlap(target, window.tensors[saved.tensor]):
            # A value that is put back before backward does no harm.
            final_digest = writes[-1].digests.get(events.AFTER_WRITE)
            is_restored = final_digest == op.digests[events.BEFORE_WRITE]
            # The author of a custom Function knows what its backward expects.
            return None if is_restored or _is_in_custom_function(op) else op
    return None


def _surely_overlap(one: ops.Tensor, other: ops.Tensor) -> bool:
    """Return whether two views share elements. Views that may only interleave do not count."""
    if (one.offset, one.shape, one.stride) == (other.offset, other.shape, other.stride):
        return True
    (start, end, dense), (other_start, other_end, other_dense) = _span(one), _span(other)
    return (dense or other_dense) and start < other_end and other_start < end


def _span(tensor: ops.Tensor) -> tuple[int, int, bool]:
    """Return a view's start and end in its storage, and whether it covers all between them."""
    length, elements = 1, 1
    for size, stride in zip(tensor.shape, tensor.stride, strict=False):
        length, elements = length + (size - 1) * stride, elements * size
    return tensor.offset, tensor.offset + length, length == elements


def _is_in_custom_function(op: Op) -> bool:
    return any(site.module == "torch.autograd.function" for site in op.stack)


def _is_running_statistic(saved: events.SavedTensor) -> bool:
    """Return whether batch norm saved a running statistic, which its backward will not read."""
    return "BatchNorm" in saved.node and len(saved.shape) == 1 and saved.parameter is None


def _is_buffer(backward: BackwardPass, saved: events.SavedTensor, writer: Op) -> bool:
    """Return whether the overwritten tensor is no parameter, and is older than the op window."""
    window = backward.window
    assert window is not None
    storage = window.tensors[writer.event.writes[0]].storage
    allocating_ops = (
        op for op in window.ops if all(use.tensor.storage != storage for use in op.inputs)
    )
    is_new = any(output.storage == storage for op in allocating_ops for output in op.outputs)
    return saved.parameter is None and not is_new
