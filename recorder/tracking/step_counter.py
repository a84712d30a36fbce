"""Decides whose updates count as the job's training steps."""

from ..core.plans import CountUpdate
from ..core.python_core import Core
from .model_registry import KnownOptimizer, ModelRegistry

# Steps are those of one optimizer, the primary. Another takes over when it has stepped this often
# in a row, which is more than a GAN's critic does between two steps of its generator.
_HANDOVER_STEPS = 128


class StepCounter:
    def __init__(self, core: Core, models: ModelRegistry) -> None:
        self._core = core
        self._models = models

    def count_update(self, optimizer: KnownOptimizer, unless_nested: bool = False) -> CountUpdate:
        """Return the action that counts a step of an optimizer that wraps no other.

        The optimizer becomes the primary at once if there is none, or if it was built since the
        primary last stepped.
        """
        core = self._core
        is_new = optimizer.built_in_step == core.step and not core.is_ending
        if is_new or core.primary not in self._models.optimizer_ids:
            core.primary = optimizer.id
        return CountUpdate(optimizer.id, _HANDOVER_STEPS, unless_nested)
