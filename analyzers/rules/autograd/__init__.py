"""Rules about the autograd graph and the backward pass."""
