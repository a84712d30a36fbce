"""Compares sets of records by their MinHash sketches: the smallest hashes of their numbers.

Up to the lowest of some sketches' largest hashes, every one is complete. The hashes in that range
are therefore the same random sample of the dataset in all of them.
"""

from collections.abc import Sequence

from ....replayer.engine.run import Process
from ....replayer.state.dataloaders import Loader
from ....traces.records.events import Indices


def samples(epochs: Sequence[Indices]) -> list[set[int]]:
    """Return each epoch's records, among a sample of the dataset that is the same for all."""
    partial = (
        epoch.sketch[-1] for epoch in epochs if len(epoch.sketch) + epoch.repeats < epoch.items
    )
    cutoff = min(partial, default=float("inf"))
    return [{value for value in epoch.sketch if value <= cutoff} for epoch in epochs]


def training_loaders(process: Process) -> list[Loader]:
    """All ranks run the same script, so their nth training loaders correspond."""
    return [loader for loader in process.data.loaders.values() if loader.trains and loader.passes]


def training_epochs(loader: Loader) -> list[Indices]:
    """Return the indices of the loader's first training epochs that ran to their end."""
    trained = (each.indices for each in loader.first_passes if each.first_trained)
    return [epoch for epoch in trained if epoch is not None and epoch.done and epoch.sketch]
