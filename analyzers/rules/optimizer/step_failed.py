"""Names the parameter and the op on which an optimizer's step raised."""

from typing import Any

from ....replayer import formatting, torch_errors
from ....replayer.state.calls import Call, Failure, Location
from ....replayer.state.definitions import mask_of, members
from ....replayer.state.optimizers import Optimizer
from ....traces.records import events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# A foreach op has as many inputs as the model has parameters.
_MAX_SHAPES_SHOWN = 4


class StepFailed(Rule):
    """An optimizer's `step` raised an exception.

    The traceback ends in a loop over anonymous tensors. This rule says which parameter the step was
    working on, with its shape, dtype and parameter group, and which op failed on what shapes.

    ## Example

    A factored optimizer written for matrices meets a convolution's 3-D weight:

    ```python
    estimate = torch.mm(rows.unsqueeze(-1), columns.unsqueeze(0))
    ```

    Use instead:

    ```python
    estimate = rows.unsqueeze(-1) * columns.unsqueeze(-2)
    ```

    ## Limits

    - The parameter is read from the traceback's frames, so it is unknown when a foreach or fused
      kernel fails on a whole list.
    - The op is known only at an optimizer's first step, and in steps recorded with `--ops`.
    - Errors from a closure, from another rank and from running out of memory are left to other
      rules.
    """

    needs = (Fact.UPDATES,)

    def on_failure(self, call: Call[Any]) -> None:
        failure = call.failure
        if failure is None or failure.raised_in is not call:
            return
        if torch_errors.is_external(failure):
            if isinstance(call.event, events.Step):
                self.cannot_tell("a step was cut short by something outside the optimizer")
            return
        details = self.state.step_failures.get(failure)
        if isinstance(call.event, events.Step) and details is not None and not details.in_closure:
            self.report((call.event.stack, failure.name), self._describe(call, failure, details))

    def _describe(
        self, call: Call[events.Step], failure: Failure, details: events.StepFailure
    ) -> RawFinding:
        state = self.state
        optimizer = state.optimizers[call.event.optimizer]
        op = state.window.failed_op(failure) if state.window is not None else None
        candidates = mask_of(details.parameters) or (op.parameters if op is not None else 0)
        parameter = next(members(candidates)) if candidates.bit_count() == 1 else None
        step = f"{optimizer.name}.step()"

        evidence = [] if parameter is None else [self._parameter_evidence(parameter, optimizer)]
        nth = "for the first time" if optimizer.last_step is None else "again"
        passes = formatting.plural(state.backward_passes, "backward pass", "backward passes")
        evidence.append(RawEvidence(call, f"{step} ran {nth}, {passes} into the run"))
        failed_op = "it"
        if op is not None:
            shapes = [str(list(use.tensor.shape)) for use in op.inputs[:_MAX_SHAPES_SHOWN]]
            failed_op = f"{op.name} on {' and '.join(shapes)}" if shapes else op.name
        evidence.append(RawEvidence(failure, f"{failed_op} raised {formatting.quote(failure)}"))

        if parameter is None:
            message = f"{step} raised {formatting.quote(failure)}"
            fix = "check that this optimizer supports every parameter and gradient that it is given"
        else:
            message = f"{step} failed on {state.parameters.with_shape(parameter)}"
            fix = (
                f"make the optimizer handle {self._what_is_special(parameter, optimizer)}, "
                f"or give {state.parameters.name(parameter)} to another one"
            )
        return RawFinding(Severity.ERROR, message, failure, evidence, fix, candidates, failure)

    def _parameter_evidence(self, parameter: int, optimizer: Optimizer) -> RawEvidence:
        parameters = self.state.parameters
        definition = parameters.definition(parameter)
        kind = f"{definition.dtype} on {definition.device}" if definition else "a parameter"
        note = (
            f"{parameters.name(parameter)} has shape {list(parameters.shape(parameter))}, "
            f"is {kind}, and is in group {optimizer.group_of(parameter)}"
        )
        stack = parameters.made_at(parameter) or (optimizer.built.stack if optimizer.built else ())
        return RawEvidence(Location(stack, 0, 0), note)

    def _what_is_special(self, parameter: int, optimizer: Optimizer) -> str:
        """Say how a parameter differs from those that the step handled before it."""
        parameters = self.state.parameters
        this = parameters.definition(parameter)
        before = optimizer.parameters & ((1 << parameter) - 1)
        earlier = [d for d in map(parameters.definition, members(before)) if d is not None]
        if this is not None and earlier:
            if all(other.dtype != this.dtype for other in earlier):
                return f"{this.dtype} parameters"
            if all(len(other.shape) != len(this.shape) for other in earlier):
                return f"{len(this.shape)}-D parameters"
        return "this parameter and its gradient"
