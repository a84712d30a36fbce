"""Replays captures, and decides whether each did what the job's step did."""

import math

import safetensors
import torch
from torch import fx

from ...traces.records import captures
from ..reexecute import script
from ..reexecute.builder import isolated
from ..reexecute.outcome import Result
from . import runtime, spike_rows
from .graph import CannotReplay, CapturedGraph, build, forged
from .interpreter import Interpreter, Taint, WrongLayout
from .outcome import Origin, Outcome
from .selection import Capture, Selection

# Kernels differ between machines in how they round, and half precision shows it.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2

# With other random numbers, a spike has reproduced if the loss is within this fraction of it.
_RANDOM_TOLERANCE = 0.5

_OTHER_RANDOM_NUMBERS = "a CPU cannot draw the random numbers that the device drew, as for dropout"


def replay(selection: Selection, with_script: bool) -> Outcome:
    """Return the outcome of the first candidate that reproduces, or else of the first."""
    outcomes = []
    for capture in selection.candidates:
        outcomes.append(Outcome(capture.rank))
        try:
            _replay(capture, build(capture, selection.peers), outcomes[-1], with_script)
        except CannotReplay as error:
            outcomes[-1].reason = str(error)
        if outcomes[-1].result is not Result.NOT_REPRODUCED:
            return outcomes[-1]
    return outcomes[0]


def _replay(capture: Capture, built: CapturedGraph, outcome: Outcome, with_script: bool) -> None:
    run, error = Interpreter(built), None
    try:
        with isolated():
            run.run()
    except safetensors.SafetensorError as damage:
        raise forged(capture, damage) from None
    except WrongLayout as mismatch:
        raise CannotReplay(f"{mismatch}{_advice(capture)}") from None
    except Exception as raised:
        error = raised
        outcome.error = f"{type(error).__name__}: {error}"
    outcome.ops, outcome.loss = run.ops, run.loss
    if built.draws_on_device:
        outcome.notes.append(_OTHER_RANDOM_NUMBERS)
    if built.has_custom_function:
        outcome.notes.append("the backward of a custom Function was derived from its forward")
    if capture.event.is_reused:
        outcome.notes.append("the forward's ops are those of earlier steps, which repeated them")

    taint = run.found or (run.latest if capture.event.reason == captures.EXCEPTION else None)
    if error is not None:
        _judge_error(capture, built, run, error, outcome)
    elif capture.event.reason in (*captures.SPIKES, captures.REQUESTED) and taint is None:
        _judge_loss(capture, built, run, outcome)
    else:
        _judge_non_finite(capture, built, taint, outcome)
    if with_script:
        outcome.script = _script(built, run.node if error else None, taint)


def _judge_error(
    capture: Capture, built: CapturedGraph, run: Interpreter, error: Exception, outcome: Outcome
) -> None:
    source = built.sources.get(run.node) if run.node else None
    where = source.name if source else "backward"
    # Inside a forward that was not watched, and in backward, the failing op is not on record.
    may_be_unrecorded = built.failing is None and (source is None or capture.event.is_reused)
    is_alike = may_be_unrecorded and (type(error).__name__ == capture.failure or source is not None)
    is_the_jobs = capture.event.reason == captures.EXCEPTION and (
        run.node is built.failing or is_alike
    )
    if not is_the_jobs or isinstance(error, NotImplementedError | MemoryError):
        first_line = outcome.error.partition("\n")[0][:200]
        raise CannotReplay(f"{where} failed here, and not in the job ({first_line})")
    outcome.result = Result.REPRODUCED
    outcome.origin = Origin(source, run.inputs) if source else None


def _judge_loss(capture: Capture, built: CapturedGraph, run: Interpreter, outcome: Outcome) -> None:
    is_spike = capture.event.reason in captures.SPIKES
    _require_same_loss(capture, built, outcome, is_spike)
    outcome.result = Result.REPRODUCED if is_spike else Result.CLEAN
    if is_spike:
        outcome.rows, outcome.batch_size = spike_rows.dominant_rows(run)
        outcome.largest_gradient = spike_rows.largest_gradient(run)


def _judge_non_finite(
    capture: Capture, built: CapturedGraph, taint: Taint | None, outcome: Outcome
) -> None:
    recorded, reason = capture.event.loss, capture.event.reason
    if recorded is not None and math.isfinite(recorded):
        _require_same_loss(capture, built, outcome, is_rough=True)
    if taint is not None:
        outcome.result, outcome.origin = Result.REPRODUCED, taint.origin
    elif reason == captures.EXCEPTION:
        raise CannotReplay("its ops ran clean, so Python code, the device or a peer ended the job")
    else:
        outside = (
            "it may come from a hook, a custom backward, a device's kernel, or a forward that ran "
            "before an earlier backward"
        )
        raise CannotReplay(f"its values are all finite here; {outside}{_advice(capture)}")


def _require_same_loss(
    capture: Capture, built: CapturedGraph, outcome: Outcome, is_rough: bool
) -> None:
    recorded, replayed = capture.event.loss, outcome.loss
    if recorded is None:
        outcome.notes.append("backward did not start from one number, so no loss was compared")
        return
    is_half = any(each.dtype in (torch.float16, torch.bfloat16) for each in built.layouts.values())
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    if built.draws_on_device and is_rough:
        tolerance = _RANDOM_TOLERANCE
    if replayed is None or not math.isclose(recorded, replayed, rel_tol=tolerance, abs_tol=1e-6):
        cause = f"; {_OTHER_RANDOM_NUMBERS}" if built.draws_on_device else _advice(capture)
        raise CannotReplay(f"its loss is {replayed} here, and was {recorded} in the job{cause}")


def _advice(capture: Capture) -> str:
    if not capture.event.is_reused:
        return ""
    return f"; if its forward took a new path, record again with --capture-step {capture.step}"


def _script(built: CapturedGraph, raising: fx.Node | None, taint: Taint | None) -> str:
    """Return the graph as a script, which fails at the op to blame or else prints the loss."""
    graph, marked = built.graph, raising
    if raising is None and taint is not None:
        check = runtime.check_backward if taint.origin.in_backward else runtime.check
        with graph.inserting_after(taint.node):
            marked = graph.create_node("call_function", check, (taint.node,))
    elif raising is None:
        with graph.inserting_before(next(reversed(graph.nodes))):
            graph.create_node("call_function", print, ("loss:", *built.roots))
    return script.render_captured(graph, runtime, marked)
