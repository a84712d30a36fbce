"""Finds shards of one gradient that are each clipped by their own norm."""

from collections.abc import Iterator

from ....replayer.engine.run import Process
from ....replayer.state.clipping import Clipping
from ...engine.facts import Fact
from ...engine.findings import Severity
from ...engine.recurrence import MIN_OCCASIONS
from ...engine.rule import RawEvidence, RawFinding, RunRule

# The same norm, summed in another order, differs by less.
_ROUNDING = 1e-2


class LocalNorm(RunRule):
    """Each rank clips its shard of the gradient by that shard's norm, and not by the whole one.

    `clip_grad_norm_` reduces the norm over the ranks only for `DTensor`s. Given plain shards, as
    under FSDP1 or with master copies of local shards, it scales each by another factor. That turns
    the gradient, and the whole norm exceeds the limit.

    ## Example

    ```python
    model = FullyShardedDataParallel(model)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    ```

    Use instead:

    ```python
    model = FullyShardedDataParallel(model)
    model.clip_grad_norm_(1.0)
    ```

    ## Limits

    - Only the first eight clips are compared, and the limit must be exceeded in two of them.
    - The stages of a pipeline are not compared.
    """

    needs = (Fact.CLIPS, Fact.COLLECTIVES, Fact.LOSSES)

    def why_not_applicable(self) -> str | None:
        has_clips = any(process.replicas.local_clips for process in self.run.processes)
        return super().why_not_applicable() or (None if has_clips else "no plain shard was clipped")

    def check(self) -> Iterator[tuple[Process, RawFinding]]:
        for group in self.data_parallel_groups():
            rounds = list(zip(*(process.replicas.local_clips for process in group), strict=False))
            differing = [clips for clips in rounds if _differ(clips)]
            cut = [clips for clips in differing if max(_norms(clips)) > clips[0].call.event.limit]
            if len(cut) >= MIN_OCCASIONS:
                yield group[0], _describe(group, cut[0])
            elif differing and not differing[0][0].only_measures:
                self.cannot_tell("the ranks' norms differ, and seldom reached the limit at first")


def _norms(clips: tuple[Clipping, ...]) -> list[float]:
    return [clip.norm or 0 for clip in clips]


def _differ(clips: tuple[Clipping, ...]) -> bool:
    return min(_norms(clips)) < (1 - _ROUNDING) * max(_norms(clips))


def _describe(group: list[Process], clips: tuple[Clipping, ...]) -> RawFinding:
    by_norm = sorted(zip(group, clips, strict=True), key=lambda pair: pair[1].norm or 0)
    evidence = [
        RawEvidence(clip.call, f"{process.name} found a norm of {clip.norm:.3g}", process)
        for process, clip in (by_norm[0], by_norm[-1])
    ]
    message = "each rank clips its shard by that shard's norm, so the whole gradient is turned"
    fix = "all-reduce the squared norm first, or use the sharding library's own clip"
    return RawFinding(Severity.WARNING, message, clips[0].call, evidence, fix, involves=group)
