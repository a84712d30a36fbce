"""A checkpointed forward runs in an op window, and its recomputation does not."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
target, weight = torch.randint(6, (6,)), torch.rand(6)
bias = torch.randn(6, requires_grad=True)
gru = torch.nn.GRU(6, 6, batch_first=True)
CASES = {
    "cross_entropy": lambda x: F.cross_entropy(x, target, weight, label_smoothing=0.1),
    "linear": lambda x: F.linear(x.view(2, 3, 6).transpose(0, 1), x, bias),
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x.view(1, 2, 3, 6)] * 3, attn_mask=x[:3, :3], dropout_p=0.1
    ),
    "gru": lambda x: gru(x.view(2, 3, 6))[0],
    "cov": torch.cov,
    "corrcoef": torch.corrcoef,
    "quantile": lambda x: x.quantile(0.3),
    "nanquantile": lambda x: x.nanquantile(0.3, dim=0),
    "matrix_norm": lambda x: torch.linalg.matrix_norm(x, 2),
    "cond": torch.linalg.cond,
    "nuclear": lambda x: torch.norm(x, "nuc"),
    "pinv": torch.linalg.pinv,
    "cdist": lambda x: torch.cdist(x, x + 1),
    "index_fill": lambda x: x.index_fill(0, target[:2], 1.0),
    "einsum": lambda x: torch.einsum("ij,jk,kl", x, x, x),
    "matrix_power": lambda x: torch.linalg.matrix_power(x, 3),
    "max_pool1d": lambda x: F.max_pool1d(x, 2),
    "matmul4": lambda x: x.view(2, 1, 3, 6) @ x.view(1, 1, 6, 6),
    "matmul3": lambda x: x.view(2, 3, 6) @ x[None],
    "instance_norm": lambda x: F.instance_norm(x.view(2, 3, 6)),
    "embedding_bag": lambda x: F.embedding_bag(target[None], x),
}


class Model(torch.nn.Linear):
    def forward(self, case):
        return checkpoint(case, self.weight * 1, use_reentrant=False).square().sum()


model = Model(6, 6)


def attempt(name):
    try:
        model(CASES[name]).backward()
        print(name, model.weight.grad.double().sum().item())
    except Exception as error:
        print(name, type(error).__name__, str(error)[:100].replace("\n", " "))
    model.weight.grad = None


for name in CASES:
    exec(f"attempt({name!r})")  # a new call site, so a new window
