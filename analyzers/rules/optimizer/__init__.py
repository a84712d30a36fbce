"""Rules about gradients, optimizers, schedulers, scalers and modes."""
