"""Finds tensor-parallel ranks that read different batches."""

from collections.abc import Iterator

from ....replayer.engine.run import Process
from ....replayer.state.calls import Location
from ....replayer.state.dataloaders import Loader
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.rule import RawEvidence, RawFinding, RunRule


class BatchNotShared(RunRule):
    """The ranks of a tensor-parallel group read different batches.

    Each of them computes a part of every layer for the same input, and nothing checks that it is
    the same. With a batch of its own, each adds up parts that do not belong together. The loss
    still falls a little, and the replicated weights may drift apart.

    ## Example

    ```python
    sampler = DistributedSampler(dataset)
    ```

    Use instead:

    ```python
    sampler = DistributedSampler(dataset, mesh["dp"].size(), mesh["dp"].get_local_rank())
    ```

    ## Limits

    - The first entry of the plan given to `parallelize_module` must take a replicated input, and
      none may take one that is split along its first dimension.
    - Only a `DataLoader`'s first batches are compared. A job that passes tensors between these
      ranks itself, as by broadcasting the batch, is not checked, and nor is a pipeline.
    """

    needs = (Fact.COLLECTIVES, Fact.BATCHES)
    explains = ("distributed/replica-drift", "sampler/incomplete-epochs")

    _has_compared = False

    def why_not_applicable(self) -> str | None:
        reason = "no tensor-parallel ranks had to read the same batches from a loader"
        return super().why_not_applicable() or (None if self._has_compared else reason)

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for ranks in self.run.attempts():
            readers = {rank: p for rank, p in ranks.items() if self._feeds_itself(p)}
            pairs = (
                (readers[group[0]], process, declared)
                for process in readers.values()
                for group, declared in process.replicas.shares_batch.items()
                if declared is not None and readers.get(group[0], process) is not process
            )
            for first, other, declared in pairs:
                ours, theirs = first.data.training, other.data.training
                if (
                    ours
                    and theirs
                    and (batches := list(zip(ours.samples, theirs.samples, strict=False)))
                ):
                    self._has_compared = True
                    if all(one != another for one, another in batches):
                        yield first, _describe(first, other, ours, declared)
                        break

    def _feeds_itself(self, process: Process) -> bool:
        replicas = process.replicas
        is_passed_on = replicas.sends_by_hand or replicas.passes_batches
        return process.observed(*self.probes) and not is_passed_on


def _describe(first: Process, other: Process, loader: Loader, declared: Location) -> RawFinding:
    names, at = f"{first.name} and {other.name}", loader.sampler_location
    evidence = [
        RawEvidence(declared, "this plan takes the same input on all its ranks", other),
        RawEvidence(
            at, f"each of the first {len(loader.samples)} batches differed between {names}"
        ),
    ]
    message = f"{names} share one computation, but read different batches"
    fix = "split the data only over the data-parallel dimension of the mesh"
    return RawFinding(Severity.ERROR, message, at, evidence, fix, involves=[other])
