from collections.abc import Iterator

from ....replayer import formatting, torch_errors
from ....replayer.state.dataloaders import Exhaustion
from ....replayer.state.exit_status import SIGKILL
from ....traces.records import definitions, events
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, Rule

# A process that dies with fewer bytes of growth than this may owe it to a first batch or an import.
_MIN_FATAL_GROWTH = 32 << 20

# A job that survives with less growth than this may well have meant to keep the items.
_MIN_WASTEFUL_GROWTH = 128 << 20


class Materialized(Rule):
    """A large sampler or loader is read into memory all at once, instead of being iterated lazily.

    A sampler yields its indices one at a time. `list(sampler)` turns them into Python objects of
    about 40 bytes each, so a billion rows take 40 GB. Code that resumes training sometimes does
    this to advance a random generator. The job is then killed before its first step, with no
    traceback.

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

    - The rule measures the process's resident memory, so recording needs `/proc`.
    - It is an error if the process died while reading the items. Otherwise it is a warning, and
      only if memory grew by at least 128 MiB.
    - A loader that is read into memory without killing the job may be a deliberate cache, and is
      reported as a note.
    """

    needs = (Fact.SAMPLERS, Fact.LOADERS, Fact.MEMORY)
    explains = ("memory/growth", "memory/out-of-memory")

    def why_not_applicable(self) -> str | None:
        data = self.state.data
        return None if data.loaders or data.sampler_passes else "no sampler or loader was used"

    def on_exhaustion(self, exhaustion: Exhaustion) -> None:
        # A loader's first batch also starts its workers and fills its buffers, so it is left out.
        start = exhaustion.size_at_first if exhaustion.loader else exhaustion.size_at_start
        if start and (growth := exhaustion.size - start) >= _MIN_WASTEFUL_GROWTH:
            severity = Severity.NOTE if exhaustion.loader else Severity.WARNING
            self.report(exhaustion.began.stack, self._describe(exhaustion, growth, severity))

    def conclude(self) -> Iterator[RawFinding]:
        if (fatal := self._find_fatal()) is not None:
            yield fatal
        yield from super().conclude()

    def _find_fatal(self) -> RawFinding | None:
        """Return a finding if the process ran out of memory in the middle of reading the items."""
        ending = self.state.ending
        failure = ending.failure
        raised_oom = failure is not None and torch_errors.out_of_memory(failure)
        if not (raised_oom or ending.signal == SIGKILL or ending.vanished):
            return None
        for exhaustion in self.state.data.exhaustions.values():
            stack = exhaustion.began.stack
            raised_elsewhere = failure is not None and failure.stack[-len(stack) :] != stack
            if raised_elsewhere:
                continue
            growth = self._growth_until_death(exhaustion)
            if growth >= _MIN_FATAL_GROWTH or (raised_oom and exhaustion.sampler):
                finding = self._describe(exhaustion, growth, Severity.ERROR)
                death = f"raised {formatting.quote(failure)}" if failure else ending.describe()
                note = f"the process {death} before the end"
                finding.evidence.append(RawEvidence(exhaustion.began, note))
                finding.message += f", and the process {ending.describe()}"
                finding.failure, finding.explains_death = failure, True
                return finding
        return None

    def _growth_until_death(self, exhaustion: Exhaustion) -> int:
        """Return the bytes by which memory grew while items were being read.

        Later growth does not count, because the job may have left the iterator half used.
        """
        ending = self.state.ending
        if exhaustion.size_at_start is None:
            return 0
        if exhaustion.size_at_first is None:  # it died while building the permutation
            return ending.peak_resident - exhaustion.size_at_start
        died_loading = isinstance(getattr(ending.last_seen, "event", None), events.Batch)
        if exhaustion.loader and not died_loading:
            return 0
        return exhaustion.size - exhaustion.size_at_first

    def _describe(self, exhaustion: Exhaustion, growth: int, severity: Severity) -> RawFinding:
        table, at, items = self.state.definitions, exhaustion.began, exhaustion.items
        sampler = table.get(definitions.Sampler, exhaustion.sampler)
        if exhaustion.loader:
            name, unit = table.class_name(definitions.Loader, exhaustion.loader), "batches"
            drawn = f"{items:,} batches"
            fix = "work on each batch as it comes, and keep none"
        else:
            name, unit = table.class_name(definitions.Sampler, exhaustion.sampler), "items"
            drawn = f"over {items:,}"
            fix = (
                "iterate it lazily; to resume, restore its generator's state or call set_epoch "
                "instead of listing it"
            )
        length = f" of {sampler.length:,} {unit}" if sampler and sampler.length else ""
        evidence = [RawEvidence(at, f"a {name}{length} was iterated with no training in between")]
        if growth > 0:
            when = f"as {drawn} were drawn" if items > 1 else "while it was read"
            evidence.append(RawEvidence(at, f"memory grew by {formatting.size(growth)} {when}"))
        message = f"a {name}{length} was drained into memory"
        return RawFinding(severity, message, at, evidence, fix)
