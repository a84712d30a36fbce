"""Lists all differences between two runs that a seed does not explain."""

import difflib
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ...replayer import formatting
from ...replayer.engine.ranks import RankProcesses
from ...replayer.locations import Locator
from ...traces.records.definitions import Site
from ...traces.sources.trace import Trace
from .profile import CallHistory, Profile
from .settings import Setting, differing_settings

# A call that depends on values can be made for a while in one run and not in the other. A change
# must last for this many steps, and this share of the run, or else come at fixed intervals.
_MIN_STEPS, _MIN_SHARE, _MIN_PERIODIC_CALLS = 8, 0.1, 3

# Inputs, losses and times differ only if their ranges lie apart, and their medians by this factor.
_INPUT_FACTOR, _LOSS_FACTOR, _TIME_FACTOR = 2.0, 4.0, 3.0
_MIN_SECONDS = 0.005

# Seeds end at losses that differ manyfold once they are tiny, so the gap must also be this share
# of the first loss.
_SHARE_OF_FIRST_LOSS = 0.3

_MEMORY_FACTOR, _MIN_BYTES = 1.25, 128 << 20

# A number with more digits than this was computed, perhaps from random data.
_MAX_TYPED_DIGITS = 4

_MIN_LINE_SIMILARITY = 0.5
_MAX_LAYERS_NAMED = 3

# These settings say nothing of the training: the command has the seed in it.
_CONTEXT = ("command", "tracerec", "probes")


class Change(NamedTuple):
    """`site` is its line in the bad run, or else in the good one."""

    kind: str
    what: str
    good: str | None
    bad: str | None
    site: Site | None = None


@dataclass(frozen=True)
class Changes:
    """`context` has what differs and is no change."""

    changes: list[Change]
    context: list[Setting]
    missing_data: list[str]
    not_compared: list[str]


def changes_between(good: Trace, bad: Trace, locator: Locator) -> Changes:
    """Compare the last process of the lowest rank of each run."""
    runs = RankProcesses(good), RankProcesses(bad)
    processes = [run.of(None)[-1] for run in runs]
    a, b = (Profile(process, locator) for process in processes)
    settings = differing_settings(*processes)
    context = [s for s in settings if s.name in _CONTEXT or "seed" in s.name.lower()]
    changes = [
        *_code(a, b),
        *(Change("setting", *setting) for setting in settings if setting not in context),
        *(_flags(a, b) if a.flags and b.flags else ()),
        *(_layers(a, b) if a.layers and b.layers else ()),
        *_rates(a, b),
        *_calls(a, b),
        *_values(a, b),
        *_resources(a, b),
    ]
    if a.state.step != b.state.step:
        context.append(Setting("steps", f"{a.state.step:,}", f"{b.state.step:,}"))
    named = list(zip(("good", "bad"), runs, (a, b), strict=True))
    missing = [f"in the {n} run, {gap}" for n, run, _ in named for gap in run.missing_data()]
    unknown = "flags, layers and inputs are not compared, as the {} run has no record of them"
    return Changes(
        changes, context, missing, [unknown.format(n) for n, _, p in named if not p.flags]
    )


def _code(a: Profile, b: Profile) -> Iterator[Change]:
    if a.revision and b.revision and a.revision != b.revision:
        yield Change("code", "the git revision", a.revision[:12], b.revision[:12])
    old, new = a.user_lines(), b.user_lines()
    by_place = {(site.file, site.line): site.source for site in old}
    shared = [site for site in new if (site.file, site.line) in by_place]
    # A trace has only the lines that it saw, and a random branch shows some in one run alone.
    if shared and all(by_place[site.file, site.line] == site.source for site in shared):
        return
    texts = [[site.source.strip() for site in lines] for lines in (old, new)]
    for tag, i, j, k, m in difflib.SequenceMatcher(
        None, texts[0], texts[1], autojunk=False
    ).get_opcodes():
        for site in new[k:m] if tag == "replace" else ():
            text = site.source.strip()
            if (site.file, site.line) not in b.seeding_lines and text not in texts[0]:
                for before in difflib.get_close_matches(
                    text, texts[0][i:j], 1, _MIN_LINE_SIMILARITY
                ):
                    yield Change("code", "a line", before, text, site)


def _flags(a: Profile, b: Profile) -> Iterator[Change]:
    for name in (name for name in a.flags if name in b.flags and a.flags[name] != b.flags[name]):
        yield Change("flag", name, a.flags[name], b.flags[name])


def _layers(a: Profile, b: Profile) -> Iterator[Change]:
    """The same change in many layers is one change."""
    paths: dict[tuple[str, str | None, str | None], list[str]] = defaultdict(list)
    for path in a.layers | b.layers:
        old, new = a.layers.get(path), b.layers.get(path)
        names = [layer.type_name.rpartition(".")[2] if layer else None for layer in (old, new)]
        is_torchs = any(layer and layer.type_name.startswith("torch.") for layer in (old, new))
        if old is None or new is None or (is_torchs and names[0] != names[1]):
            paths["the class", names[0], names[1]].append(path)
            continue
        before, after = dict(old.settings), dict(new.settings)
        for name in (n for n in before if n in after and repr(before[n]) != repr(after[n])):
            if "seed" not in name and _is_typed(before[name], after[name]):
                paths[name, str(before[name]), str(after[name])].append(path)
    for (name, good, bad), found in paths.items():
        more = f" and {len(found) - _MAX_LAYERS_NAMED} more" * (len(found) > _MAX_LAYERS_NAMED)
        kind = b.layers.get(found[0]) or a.layers[found[0]]
        subject = name if name == "the class" else f"{kind.type_name.rpartition('.')[2]}'s {name}"
        yield Change(
            "model", f"{subject} in {', '.join(found[:_MAX_LAYERS_NAMED])}{more}", good, bad
        )


def _is_typed(*values: object) -> bool:
    return any(type(v) is not float or float(f"{v:.{_MAX_TYPED_DIGITS}g}") == v for v in values)


def _rates(a: Profile, b: Profile) -> Iterator[Change]:
    # A schedule that follows a metric, or waits for a scaler, differs with the seed.
    states = (a.state, b.state)
    if any(s.scaler_calls or any(e.takes_metric for e in s.schedules.all()) for s in states):
        return
    for number in sorted(a.rates.keys() & b.rates.keys()):
        old, new = a.rates[number], b.rates[number]
        steps = [s for s in old if s in new and not math.isclose(old[s], new[s], rel_tol=1e-6)]
        if steps:
            what, site = f"the learning rate, from step {steps[0]:,}", b.sites["rate", number]
            yield Change("schedule", what, f"{old[steps[0]]:.6g}", f"{new[steps[0]]:.6g}", site)
            return


def _calls(a: Profile, b: Profile) -> Iterator[Change]:
    steps = min(a.state.step, b.state.step)
    for key, known in (a.calls | b.calls).items():
        old, new = (profile.calls.get(key) or CallHistory("", None) for profile in (a, b))
        end = min([steps, *(each.spans[-1][0] for each in (old, new) if each.is_cut)])
        counts = [dict(each.spans) for each in (old, new)]
        starts = sorted({step for each in counts for step in each if step < end})
        now, differing = [0, 0], []
        for start, stop in pairwise([*starts, end]):
            now = [each.get(start, count) for each, count in zip(counts, now, strict=True)]
            if now[0] != now[1]:
                differing.append((start, stop, now[0], now[1]))
        if differing and _is_a_habit(differing, end, old, new):
            first, _, good, bad = max(differing, key=lambda span: span[1] - span[0])
            is_brief = all(stop - start == 1 for start, stop, _, _ in differing)
            when = f"in {len(differing):,} steps" if is_brief else "in each step"
            what = f"calls of {known.label} {when}, from step {min(first, differing[0][0]):,}"
            yield Change("calls", what, str(good), str(bad), known.site)


def _is_a_habit(
    differing: Sequence[tuple[int, int, int, int]], steps: int, old: CallHistory, new: CallHistory
) -> bool:
    """Return whether the spans in which two counts differ are too regular to come of values."""
    lengths = [stop - start for start, stop, _, _ in differing]
    gaps = {later[0] - earlier[0] for earlier, later in pairwise(differing[1:])}
    is_periodic = len(differing) >= _MIN_PERIODIC_CALLS and len(gaps) == 1
    is_periodic &= len({span[2:] for span in differing[1:]}) == 1 and _is_regular(old, new)
    is_long = max(lengths) >= max(min(_MIN_STEPS, steps - 1), _MIN_SHARE * steps, 2)
    return is_periodic or (is_long and _is_regular(old, new))


def _is_regular(*histories: CallHistory) -> bool:
    """Return whether each count changes only a few times, or at a few fixed intervals."""
    lengths = ({b[0] - a[0] for a, b in pairwise(each.spans[1:])} for each in histories)
    return all(len(each) <= 3 for each in lengths)


def _values(a: Profile, b: Profile) -> Iterator[Change]:
    for number in sorted(a.input_scales.keys() & b.input_scales.keys()):
        if medians := _apart(a.input_scales[number], b.input_scales[number], _INPUT_FACTOR):
            good, bad = (f"about {median:.3g}" for median in medians)
            yield Change("inputs", "the scale of the input", good, bad, b.sites["input", number])
    for number in sorted(a.losses.keys() & b.losses.keys()):
        steps = [step for step in a.losses[number] if step in b.losses[number]]
        old, new = ([each.losses[number][step] for step in steps] for each in (a, b))
        site, part = b.sites["loss", number], max(1, len(steps) // 4)
        are_finite = [all(map(math.isfinite, losses[-part:])) for losses in (old, new)]
        if are_finite[0] != are_finite[1]:
            yield Change("loss", "the loss at the end", f"{old[-1]:.3g}", f"{new[-1]:.3g}", site)
        elif medians := _apart(old[-part:], new[-part:], _LOSS_FACTOR):
            first = min(max(map(abs, losses[:part])) for losses in (old, new))
            if abs(medians[0] - medians[1]) > _SHARE_OF_FIRST_LOSS * first:
                good, bad = (f"about {median:.3g}" for median in medians)
                yield Change("loss", "the loss towards the end", good, bad, site)


def _resources(a: Profile, b: Profile) -> Iterator[Change]:
    for device in sorted(a.state.memory.peaks.keys() & b.state.memory.peaks.keys()):
        peaks = [each.state.memory.peaks[device] for each in (a, b)]
        if max(peaks) > max(_MEMORY_FACTOR * min(peaks), min(peaks) + _MIN_BYTES):
            good, bad = map(formatting.size, peaks)
            yield Change("memory", f"the peak on {device}", good, bad)
    old, new = ([step.duration / 1e6 for step in each.state.timing.kept.samples] for each in (a, b))
    medians = _apart(old, new, _TIME_FACTOR)
    if medians and abs(medians[0] - medians[1]) >= _MIN_SECONDS:
        good, bad = map(formatting.seconds, medians)
        yield Change("time", "the median step", good, bad)
    if a.state.ending.failed != b.state.ending.failed:
        yield Change("ending", "the process", a.state.ending.describe(), b.state.ending.describe())


def _apart(old: list[float], new: list[float], factor: float) -> tuple[float, float] | None:
    """Return the medians of two samples, if they differ by this factor and beyond their spread."""
    old, new = ([value for value in values if math.isfinite(value)] for values in (old, new))
    if min(len(old), len(new)) < 3:
        return None
    low, high = sorted((sorted(map(abs, values)) for values in (old, new)), key=statistics.median)
    is_beyond_spread = low[-1 - len(low) // 10] < high[len(high) // 10]
    is_large = statistics.median(high) > factor * statistics.median(low)
    return (
        (statistics.median(old), statistics.median(new)) if is_beyond_spread and is_large else None
    )
