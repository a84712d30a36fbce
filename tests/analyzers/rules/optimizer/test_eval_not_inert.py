import torch
from harness import parallel
from harness.expect import finds, notes, passes
from harness.models import adam, batch, fit, mlp, mse
from harness.ranks import fsdp_on_cpu, on_ranks
from torch import nn
from torch.nn import functional

RULE = "optimizer/eval-not-inert"


class Network(nn.Module):
    """Two layers, with a function of the test's between them."""

    def __init__(self, middle):
        super().__init__()
        self.body, self.head, self.middle = nn.Linear(4, 8), nn.Linear(8, 1), middle
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        return self.head(self.middle(self, self.body(x)))


def train_and_validate(model, draws=1):
    optimizer, (x, y) = adam(model), batch(16)
    for _ in range(2):
        fit(model.train(), optimizer)
        with torch.no_grad():
            model.eval()
            mse(torch.stack([model(x) for _ in range(draws)]).mean(0), y).item()


@finds(RULE, "still applies dropout")
def test_functional_dropout():
    train_and_validate(Network(lambda self, h: functional.dropout(h, 0.3)))  # here


@finds(RULE, "still applies dropout")
def test_dropout_in_attention():
    def attend(self, h):
        h = h[None, None]
        return functional.scaled_dot_product_attention(h, h, h, dropout_p=0.2)[0, 0]  # here

    train_and_validate(Network(attend))


@finds(RULE, "batch norm statistics")
def test_functional_batch_norm():
    def normalize(self, h):
        return functional.batch_norm(h, self.mean, self.variance, training=True)  # here

    train_and_validate(Network(normalize))


@finds(RULE, "a buffer that training reads")
def test_a_running_mean_of_the_jobs_own():
    def center(self, h):
        self.mean.lerp_(h.detach().mean(0), 0.1)  # here
        return h - self.mean

    train_and_validate(Network(center))


@notes(RULE, "still applies dropout")
def test_monte_carlo_dropout_by_a_function():
    train_and_validate(Network(lambda self, h: functional.dropout(h, 0.3)), draws=4)  # here


@passes(RULE)
def test_functions_that_follow_the_mode():
    def middle(self, h):
        h = functional.batch_norm(h, self.mean, self.variance, training=self.training)
        return functional.dropout(h, 0.3, self.training)

    train_and_validate(Network(middle))


@passes(RULE)
def test_sampling_scratch_space_and_a_cache():
    def middle(self, h):
        self.mean.copy_(h.detach().mean(0))
        if not self.training:
            self.variance[:4] += h[0, :4]
        return h - self.mean + 0.1 * torch.randn_like(h) + torch.empty_like(h).bernoulli_(0.5)

    train_and_validate(Network(middle))


@passes(RULE)
def test_torchs_own_layers():
    train_and_validate(mlp(dropout=0.2, norm=True))


@fsdp_on_cpu
@passes(RULE)
@on_ranks()
def test_fsdp2_gathers_its_weights_for_evaluation(rank):
    job = parallel.fsdp2(0.01)
    torch.manual_seed(rank)
    for _ in range(2):
        fit(job.model.train(), job.optimizer)
        with torch.no_grad():
            job.model.eval()(torch.ones(2, 4))
