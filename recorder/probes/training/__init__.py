"""Probes for modules, backward passes, optimizers and what surrounds a step."""
