"""Everything that analysis knows about training libraries other than torch's core.

Rules and the replayer never name a library themselves. They ask the functions here, which read one
table, so supporting another library means adding one entry to `FRAMEWORKS`.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from ..traces.records.definitions import Layout, Parameter, Sampler, Site


@dataclass(frozen=True)
class Framework:
    """How to recognise one library in a trace, and what it changes about training."""

    name: str
    # The attributes under which its wrappers keep the user's module.
    wrapper_attributes: tuple[str, ...] = ()
    # If it stores gradients somewhere other than `.grad`: the packages of its module classes, and
    # the attributes that it puts on parameters. Either one gives it away.
    engine_packages: tuple[str, ...] = ()
    engine_attributes: tuple[str, ...] = ()
    # The attribute of its own parameters, if it has a mode in which those do have their `.grad`.
    flat_parameter_attribute: str | None = None
    # The parameter attributes that hold per-sample gradients or their clipped sum.
    per_sample_attributes: tuple[str, ...] = ()
    # The attribute in which its samplers keep their number of shards.
    shard_count_attribute: str | None = None
    # The module that shards parameters or their state, and reduces the gradients for that.
    sharding_module: str | None = None
    # The module that steps a scheduler once for each process, and expects it to be sized for that.
    per_process_scheduler_module: str | None = None
    # The module whose loop clears gradients, and where a user can add a clear of their own.
    loop_module: str | None = None
    after_step_hook: str = ""
    # The module whose metrics run without gradients.
    metrics_module: str | None = None
    # The module whose loaders draw one batch more than they have handed over.
    prefetching_module: str | None = None


FRAMEWORKS = (
    Framework("DDP", wrapper_attributes=("module",), shard_count_attribute="num_replicas"),
    Framework("torch.compile", wrapper_attributes=("_orig_mod",)),
    Framework("FSDP2", sharding_module="torch.distributed.fsdp"),
    Framework(
        "accelerate",
        shard_count_attribute="num_processes",
        per_process_scheduler_module="accelerate.scheduler",
        prefetching_module="accelerate.data_loader",
    ),
    Framework(
        "DeepSpeed",
        engine_packages=("deepspeed",),
        engine_attributes=("ds_id", "_hp_mapping"),
        sharding_module="deepspeed.runtime.zero",
    ),
    Framework("Megatron", engine_packages=("megatron",)),
    Framework("an engine that uses main_grad", engine_attributes=("main_grad",)),
    Framework(
        "FSDP1",
        engine_packages=("torch.distributed.fsdp.fully_sharded_data_parallel",),
        flat_parameter_attribute="_is_flat_param",
    ),
    Framework("FairScale", engine_packages=("fairscale",)),
    Framework("Lightning", wrapper_attributes=("_forward_module",)),
    Framework(
        "Opacus",
        wrapper_attributes=("_module",),
        per_sample_attributes=("grad_sample", "summed_grad"),
    ),
    Framework("torchmetrics", metrics_module="torchmetrics"),
    Framework(
        "transformers",
        loop_module="transformers.trainer",
        after_step_hook="a TrainerCallback's on_step_end",
    ),
)

WRAPPER_ATTRIBUTES = frozenset(name for f in FRAMEWORKS for name in f.wrapper_attributes)
PER_SAMPLE_ATTRIBUTES = frozenset(name for f in FRAMEWORKS for name in f.per_sample_attributes)
_SHARD_COUNT_ATTRIBUTES = tuple(filter(None, (f.shard_count_attribute for f in FRAMEWORKS)))


def gradient_engine(layouts: Iterable[Layout], parameters: Iterable[Parameter]) -> str | None:
    """Return the name of the engine that keeps gradients outside `.grad`, if the job uses one."""
    classes = {name for layout in layouts for name in layout.classes}
    attributes = {name for parameter in parameters for name in parameter.attributes}
    for framework in FRAMEWORKS:
        if any(_is_in(name, package) for package in framework.engine_packages for name in classes):
            return framework.name
    return next((f.name for f in FRAMEWORKS if attributes.intersection(f.engine_attributes)), None)


def without_wrappers(path: str) -> str:
    """Return a path in the user's own model, without prefixes such as DDP's."""
    return ".".join(dropwhile(WRAPPER_ATTRIBUTES.__contains__, path.split(".")))


def has_ddp(layout: Layout) -> bool:
    return "torch.nn.parallel.distributed.DistributedDataParallel" in layout.classes


def shows_gradients(engine: str, parameters: Iterable[Parameter]) -> bool:
    """Whether an engine leaves each gradient in the `.grad` of a flat parameter of its own."""
    attribute = next(f.flat_parameter_attribute for f in FRAMEWORKS if f.name == engine)
    return any(attribute in parameter.attributes for parameter in parameters)


def shard_count(sampler: Sampler) -> int:
    """Return the number of ranks between which a sampler is set up to split its data."""
    counts = (value for name, value in sampler.settings if name in _SHARD_COUNT_ATTRIBUTES)
    return max([1, *(count for count in counts if isinstance(count, int))])


class Issuer(enum.Enum):
    """Whose decision a collective was."""

    JOB = enum.auto()
    SHARDING_ENGINE = enum.auto()
    TORCH = enum.auto()  # a wrapper's, or one that a `DTensor`'s placements call for


def issuer_of_collective(stack: tuple[Site, ...]) -> Issuer:
    own = tuple(takewhile(lambda site: site.installed, stack))
    if _runs_in(own, "torch.distributed.tensor"):
        return Issuer.TORCH
    if is_sharding(own):
        return Issuer.SHARDING_ENGINE
    is_from_python = _runs_in(own[:1], "torch.distributed")
    is_wrappers = _runs_in(own, "torch.nn.parallel", "torch.nn.modules._functions")
    return Issuer.JOB if is_from_python and not is_wrappers else Issuer.TORCH


def is_sharding(stack: Iterable[Site]) -> bool:
    """Whether a library that shards parameters made this call."""
    return _runs_in(stack, *(f.sharding_module for f in FRAMEWORKS))


def steps_scheduler_per_process(stack: Iterable[Site]) -> bool:
    """Whether a library made this scheduler step, and makes one for each process."""
    return _runs_in(stack, *(f.per_process_scheduler_module for f in FRAMEWORKS))


def batches_read_ahead(stack: Iterable[Site]) -> int:
    """Return how many batches the library that made this draw holds back, as far as is known."""
    return int(_runs_in(stack, *(f.prefetching_module for f in FRAMEWORKS)))


def is_metric(stack: Iterable[Site]) -> bool:
    """Whether this call is inside a metric, which keeps no graph."""
    return _runs_in(stack, *(f.metrics_module for f in FRAMEWORKS))


def is_deep_copy(stack: Iterable[Site]) -> bool:
    """Whether `copy.deepcopy` made the object that has this stack."""
    return any(site.module == "copy" for site in stack)


def after_step_hook(stack: tuple[Site, ...]) -> str | None:
    """If a library's loop made this call, return where a user can run code after each step."""
    return next((f.after_step_hook for f in FRAMEWORKS if _runs_in(stack, f.loop_module)), None)


def _runs_in(stack: Iterable[Site], *modules: str | None) -> bool:
    return any(_is_in(site.module, module) for site in stack for module in modules if module)


def _is_in(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")
