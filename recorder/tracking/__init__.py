"""State that several probes share: models, gradients, steps and tensor reads."""
