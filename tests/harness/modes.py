"""What the tests of the two rules about train and eval mode share."""

import torch
from torch import nn

from harness.models import batch, mse


class FunctionalDropout(nn.Linear):
    """A model whose dropout is a function call, so that it has no dropout module."""

    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5, self.training))


@torch.no_grad()
def score(model):
    """Return the loss on a new batch, in whichever mode the model is."""
    x, y = batch()
    return mse(model(x), y).item()
