"""Finds runs that resume with only some of their training state."""

import math
from collections.abc import Iterator
from typing import Any

from ....replayer import formatting
from ....replayer.engine.run import Process, origin_of
from ....replayer.state.calls import Call, Location
from ....replayer.state.checkpoints import Restart, Setup
from ....replayer.state.definitions import union
from ....replayer.state.optimizers import Optimizer
from ....replayer.state.schedulers import Schedule
from ....traces.records import events
from ...engine import messages
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule

# A schedule that goes on does not move its rate by this fraction and then turn round.
_MIN_JUMP_FRACTION = 0.1

# A GradScaler that has its old scale seldom skips this many steps in a row.
_MIN_SKIPPED_STEPS = 3


class PartialResume(RunRule):
    """Training resumes from a checkpoint, but the optimizer, schedule or loss scale starts anew.

    The weights are only one part of the state. Without its moments, Adam takes its largest steps
    on a model that had settled. A new scheduler warms up and decays all over again, and a new
    `GradScaler` skips steps until it has found its scale.

    ## Example

    ```python
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    ```

    Use instead:

    ```python
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    ```

    ## Limits

    - Fine-tuning loads the weights alone too. So a warning needs a sign that the run goes on:
      another part is restored, the job saves to the file that it read, or the same line built the
      same optimizer in another process, which saved. Otherwise an unused optimizer state gets a
      note.
    - A checkpoint that has only weights is reported only across traces with the same `--run-id`.
    - The checkpoint must be read with `torch.load`. State that is the job's own, such as a moving
      average, is not followed.
    """

    needs = (Fact.CHECKPOINTS, Fact.CHECKPOINT_PARTS, Fact.MODELS, Fact.UPDATES)

    def why_not_applicable(self) -> str | None:
        restarts = (each for p in self.run.processes for each in p.checkpoints.restarts)
        is_resumed = any(each.loads and each.starts for each in restarts)
        return None if is_resumed else "no new optimizer went on from a checkpoint"

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for process in self.run.processes:
            for restart in process.checkpoints.restarts if process.observed(*self.probes) else ():
                for optimizer in restart.starts:
                    if finding := _Start(self.run.processes, process, restart, optimizer).check():
                        yield process, finding


class _Start:
    """One optimizer's first steps after a checkpoint was read."""

    def __init__(
        self, processes: list[Process], process: Process, restart: Restart, optimizer: Optimizer
    ) -> None:
        self._process, self._restart, self._optimizer = process, restart, optimizer
        self._schedule = restart.schedules.get(optimizer)
        self._setup = Setup.of(optimizer)
        states = (state for file in restart.files for state in file.optimizers)
        self._saved = next((state for state in states if state.sizes == self._setup.sizes), None)
        origins = filter(None, (origin_of(file, processes) for file in restart.files))
        self._origins = [(saver, save) for saver, save in origins if self._setup in save.setups]

    def check(self) -> RawFinding | None:
        optimizer = self._optimizer
        if optimizer.restored is not None:
            return self._check_schedule(optimizer.restored) or self._check_scale(optimizer.restored)
        loads = [(call, mask) for call, mask in self._restart.loads if mask & optimizer.parameters]
        if not loads or optimizer.parameters & ~union(mask for _, mask in loads):
            return None
        is_next_stage = optimizer.parameters & self._restart.trained_before
        if optimizer.state_entries and not optimizer.state_at_start and not is_next_stage:
            return self._check_optimizer(loads[-1][0])
        return None

    def _check_optimizer(self, load: Call[Any]) -> RawFinding | None:
        optimizer, saved = self._optimizer, self._saved
        is_held = saved is not None and saved.entries > 0 and self._has_same_rate(saved)
        sign = self._other_restored_part() or (
            self._sign_of_same_run() if is_held else self._declared_continuation()
        )
        if sign is None and not is_held:
            return None
        held = "holds" if saved is not None else "does not hold"
        evidence = [
            *([sign] if sign else []),
            RawEvidence(self._restart.files[-1].at, f"the checkpoint {held} an optimizer's state"),
            RawEvidence(load, "the weights were restored"),
            RawEvidence(self._first_step, f"{messages.step(optimizer)} began with no state"),
        ]
        parts = "state and schedule start" if _starts_over(self._schedule) else "state starts"
        return RawFinding(
            Severity.WARNING if sign else Severity.NOTE,
            f"the weights are resumed, but the {optimizer.name}'s {parts} anew",
            load,
            evidence,
            "save and load the state of the optimizer, and of any scheduler, with the weights",
        )

    def _check_schedule(self, load: Call[Any]) -> RawFinding | None:
        schedule, saved = self._schedule, self._saved
        if schedule is None or saved is None or not _starts_over(schedule):
            return None
        was_under_way = saved.initial_rate is not None and saved.rate != saved.initial_rate
        position = max(file.schedule_position for file in self._restart.files)
        if not (was_under_way or position) or not self._has_same_rate(saved):
            return None
        assert schedule.start is not None
        if schedule.start.initial_rate not in (None, saved.initial_rate):
            return None  # the job chose a new rate for a new phase
        curve = schedule.curve
        depends_on_position = schedule.start.is_self_contained and not curve.is_geometric
        if not depends_on_position and not _jumps([saved.rate or 0, *curve.first]):
            return None
        rates = ", ".join(f"{rate:.3g}" for rate in curve.first)
        evidence = [
            RawEvidence(
                Location(schedule.built_at, load.step, 0), f"a new {schedule.name} was built"
            ),
            RawEvidence(load, f"the optimizer was restored, at a rate of {saved.rate or 0:.3g}"),
            RawEvidence(
                schedule.first.call, f"the scheduler counted from 0: the rate went {rates}"
            ),
        ]
        message = f"the optimizer is resumed, but its {schedule.name} starts again from step 0"
        fix = "save and load the scheduler's state_dict() with the optimizer's"
        return RawFinding(Severity.WARNING, message, load, evidence, fix)

    def _check_scale(self, load: Call[Any]) -> RawFinding | None:
        optimizer = self._optimizer
        if optimizer.skipped_at_start < _MIN_SKIPPED_STEPS or not optimizer.loaded:
            return None
        skipped = formatting.plural(optimizer.skipped_at_start, "step")
        evidence = [
            RawEvidence(load, "the optimizer was restored"),
            RawEvidence(self._first_step, f"the GradScaler skipped the first {skipped}"),
        ]
        message = "the optimizer is resumed, but the loss scale has to be found again"
        fix = "save and load the GradScaler's state_dict() with the optimizer's"
        return RawFinding(Severity.WARNING, message, load, evidence, fix)

    @property
    def _first_step(self) -> Call[Any]:
        return self._restart.starts[self._optimizer]

    def _has_same_rate(self, saved: events.SavedOptimizer) -> bool:
        """Return whether it was built with the rate that the saved one was. If not, it is meant."""
        before, now = saved.initial_rate or saved.rate, self._optimizer.settings.get("lr")
        is_comparable = len(saved.sizes) == 1 and before and isinstance(now, float)
        return not is_comparable or math.isclose(before or 0, now or 0)

    def _other_restored_part(self) -> RawEvidence | None:
        schedule = self._schedule
        if schedule is not None and schedule.start is not None and schedule.start.position > 0:
            note = f"the {schedule.name} went on from step {schedule.start.position:,}"
            return RawEvidence(schedule.first.call, note)
        restored = (other.loaded for other in self._restart.starts if other.loaded is not None)
        return next((RawEvidence(at, "another optimizer was restored") for at in restored), None)

    def _sign_of_same_run(self) -> RawEvidence | None:
        for saver, save in self._origins:
            if saver is not self._process:  # in one process, it may be a second stage
                return RawEvidence(save.at, "the same optimizer's run saved the checkpoint", saver)
        files = {file.file for file in self._restart.files} - {0}
        saves = (save for save in self._process.checkpoints.saves if save.file in files)
        later = (save.at for save in saves if save.at.order > self._first_step.order)
        return next(
            (RawEvidence(at, "the job saves to the file that it read") for at in later), None
        )

    def _declared_continuation(self) -> RawEvidence | None:
        header = self._process.recording.header
        for saver, save in self._origins:
            other = saver.recording.header
            if header and other and other is not header and other.run_id == header.run_id != "":
                return RawEvidence(save.at, "an earlier part of this run saved it", saver)
        return None


def _starts_over(schedule: Schedule | None) -> bool:
    """Return whether it counts from 0, and the job neither caught it up nor gave it an epoch."""
    if schedule is None or schedule.start is None or schedule.start.position:
        return False
    first = schedule.first
    return first.updates > 0 and not first.call.event.explicit and schedule.changes_lr


def _jumps(rates: list[float]) -> bool:
    """Return whether the rate leaps up and then falls or stays, or drops and then rises."""
    distinct = [rate for n, rate in enumerate(rates) if n == 0 or rate != rates[n - 1]]
    if len(distinct) < 2 or math.isclose(*distinct[:2], rel_tol=_MIN_JUMP_FRACTION):
        return False
    saved, first, *rest = distinct
    rises_on = bool(rest) and rest[0] > first
    return rises_on if first < saved else not rises_on
