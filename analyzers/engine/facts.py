"""The kinds of observation that a rule can need. `coverage` decides which a process really gave."""

import enum
from typing import NamedTuple


class _Source(NamedTuple):
    description: str
    probes: tuple[str, ...]  # by the names that `tracerec run --disable` takes


class Fact(enum.Enum):
    """Something that a trace can show. A rule lists those that it reads in `needs`."""

    # Calls.
    FORWARDS = _Source("forwards, and changes of mode", ("modules",))
    EVALUATION = _Source("forwards that are not for training", ("modules",))
    BACKWARDS = _Source("backward passes", ("backward",))
    UPDATES = _Source("optimizers and their steps", ("optimizers",))
    SKIPPED_UPDATES = _Source("the steps that a GradScaler skips, if there is one", ("scalers",))
    SCALER_CALLS = _Source("a GradScaler's calls and its scale", ("scalers", "samples"))
    CLIPS = _Source("gradient clipping", ("clipping",))
    SCHEDULES = _Source("schedulers and the learning rates that they set", ("schedulers",))
    COLLECTIVES = _Source("process groups and collectives", ("collectives",))
    EVERY_CALL = _Source("that no forward, clip or step ran unseen", ("compilation",))

    # Parameters and gradients.
    MODELS = _Source("the parameters in modules, and loads into them", ("modules",))
    GRADIENTS = _Source("which gradients were written and cleared", ("backward", "modules"))
    GRADIENT_VALUES = _Source("samples of the gradients that outlive a step", ("samples",))
    GRADIENT_SAMPLES = _Source("samples of the gradients that steps use", ("samples",))
    WEIGHT_VERSIONS = _Source("whether a weight was written between steps", ("samples",))
    LOADS = _Source(
        "which weights each load_state_dict changed", ("modules", "restores", "samples")
    )
    METRICS = _Source("the metrics that schedulers are given", ("schedulers", "samples"))
    WEIGHTS = _Source("samples of the weights", ("samples",))
    LOSSES = _Source("each loss and gradient norm", ("samples",))

    # Graphs. What an op window shows stays true if later ones are off, so OPS names no probe.
    OPS = _Source("the ops behind the loss of each line that calls backward", ())
    SAVED_TENSORS = _Source("what autograd's nodes saved", ("backward",))
    GRAPH_LIFETIMES = _Source("how long graphs stay alive", ("lifetimes",))

    # Data and memory.
    LOADERS = _Source("DataLoaders, if there are any", ("loaders",))
    SAMPLERS = _Source("samplers that the job iterates itself", ("samplers",))
    INDICES = _Source("the indices that loaders draw", ("loaders", "indices"))
    BATCHES = _Source("samples of each loader's first batches", ("loaders", "samples"))
    WORKERS = _Source("loader workers and their random generators", ("workers",))
    STORED_RECORDS = _Source("whether a fetch alters a dataset's records", ("records", "loaders"))
    SEEDS = _Source("where generators are seeded, and their states after that", ("seeds",))
    CHECKPOINTS = _Source("torch.save and torch.load", ("checkpoints",))
    CHECKPOINT_PARTS = _Source("the states in each checkpoint", ("checkpoints", "restores"))
    CHECKPOINT_USE = _Source("whether a checkpoint is still read", ("checkpoints", "windows"))
    MEMORY = _Source("the memory in use, on the host and on devices", ("memory",))
    ENDING = _Source("how the process ended", ())
    STALLS = _Source("where each process was when the job stalled", ("stalls",))
