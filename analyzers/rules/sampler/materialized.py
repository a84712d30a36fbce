from collections.abc import Iterator

from ....replayer import formatting, torch_errors
from ....replayer.state.dataloaders import Exhaustion
from ....replayer.state.exit_status import SIGKILL
from ....traces.records import definitions, events
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# Growth below this is within what a first batch or an import can cause.
_FATAL_GROWTH = 32 << 20

# A job that survives may have meant to keep this much.
_WASTEFUL_GROWTH = 128 << 20


class Materialized(Rule):
    """A large sampler or loader is drained into memory outside iteration.

    A sampler yields indices lazily. `list(sampler)` turns them into Python objects of some 40 bytes
    each, so a billion rows take 40 GB. Resume code does this to advance a random generator, and the
    job is killed before its first step, with no traceback.

    ## Example

    ```python
    for _ in range(epochs_done):
        list(loader.sampler)
    ```

    Use instead:

    ```python
    generator.set_state(checkpoint["sampler_generator"])
    ```

    ## Limits

    It goes by the process's resident memory, so it needs `/proc`. It is an error if the process
    died there, and otherwise a warning from 128 MiB. A loader that is read into memory and survives
    may be a deliberate cache, and gets a note.
    """

    probes = ("samplers", "loaders", "memory")
    reads_gradients = False
    explains = ("memory/growth", "memory/out-of-memory")

    def why_not_applicable(self) -> str | None:
        data = self.state.data
        return None if data.loaders or data.sampler_passes else "no sampler or loader was used"

    def on_exhaustion(self, drain: Exhaustion) -> None:
        # A loader's first batch brings its workers and buffers with it.
        start = drain.size_at_first if drain.loader else drain.size_at_start
        if start and (growth := drain.size - start) >= _WASTEFUL_GROWTH:
            severity = Severity.NOTE if drain.loader else Severity.WARNING
            self.report(drain.began.stack, self._describe(drain, growth, severity))

    def conclude(self) -> Iterator[RawFinding]:
        if (fatal := self._fatal()) is not None:
            yield fatal
        yield from super().conclude()

    def _fatal(self) -> RawFinding | None:
        ending = self.state.ending
        failure = ending.failure
        ran_out = failure is not None and torch_errors.out_of_memory(failure)
        if not (ran_out or ending.signal == SIGKILL or ending.vanished):
            return None
        for drain in self.state.data.exhaustions.values():
            if (
                failure is not None
                and failure.stack[-len(drain.began.stack) :] != drain.began.stack
            ):
                continue
            growth = self._growth_until_death(drain)
            if growth >= _FATAL_GROWTH or (ran_out and drain.sampler):
                diagnosis = self._describe(drain, growth, Severity.ERROR)
                death = f"raised {formatting.quote(failure)}" if failure else ending.describe()
                diagnosis.evidence.append(
                    RawEvidence(drain.began, f"the process {death} before the end")
                )
                diagnosis.message += f", and the process {ending.describe()}"
                diagnosis.failure, diagnosis.explains_death = failure, True
                return diagnosis
        return None

    def _growth_until_death(self, drain: Exhaustion) -> int:
        """Only while items were being drawn: an iterator may be left half used."""
        ending = self.state.ending
        if drain.size_at_start is None:
            return 0
        if drain.size_at_first is None:  # it died building the permutation
            return ending.peak_resident - drain.size_at_start
        last_seen = ending.last_seen
        is_batch = isinstance(getattr(last_seen, "event", None), events.Batch)
        if drain.loader and not is_batch:
            return 0
        return drain.size - drain.size_at_first

    def _describe(self, drain: Exhaustion, growth: int, severity: Severity) -> RawFinding:
        catalog = self.state.definitions
        sampler = catalog.get(definitions.Sampler, drain.sampler)
        if drain.loader:
            name, unit = catalog.class_name(definitions.Loader, drain.loader), "batches"
            fix = "work on each batch as it comes, and keep none"
        else:
            name, unit = catalog.class_name(definitions.Sampler, drain.sampler), "items"
            fix = (
                "iterate it lazily; to resume, restore its generator's state or call set_epoch "
                "instead of listing it"
            )
        length = f" of {sampler.length:,} {unit}" if sampler and sampler.length else ""
        drawn = f"{drain.items:,} {unit} were" if drain.loader else f"over {drain.items:,} were"
        clues = [
            RawEvidence(drain.began, f"a {name}{length} was iterated with no training in between")
        ]
        if growth > 0:
            progress = f"as {drawn} drawn" if drain.items > 1 else "while it was read"
            clues.append(
                RawEvidence(drain.began, f"memory grew by {formatting.size(growth)} {progress}")
            )
        message = f"a {name}{length} was drained into memory"
        return RawFinding(severity, message, drain.began, clues, fix)
