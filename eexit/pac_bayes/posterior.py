"""Training the mean of a Gaussian posterior on its PAC-Bayes-kl bound."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy.special import logit
from torch import Tensor, nn

from eexit.bounds.valid import kl_inverse
from eexit.conformal.outputs import Rows
from eexit.conformal.scores import at_label
from eexit.data.rows import LabelledRows
from eexit.methods.routing import route
from eexit.methods.stochastic import StochasticRule
from eexit.models.heads import Heads, output_layers
from eexit.progress import progress

BATCH_ROWS = 256
STEP_SIZE = 0.05
"""In units of the prior's spread, where the KL term has curvature 1."""
TEMPERATURE = 0.5
ERROR_MEMORY = 0.9


class Posterior:
    """Gaussian output weights with the prior's variance. The prior is centred on the heads as they are now.

    With many weights, any other variance costs more KL than it could gain.
    """

    def __init__(self, heads: Heads, noise: float) -> None:
        self.heads = heads.eval().requires_grad_(False)
        self.means = [layer.weight for layer in output_layers(heads)]
        self.priors = [mean.detach().to("cpu", copy=True) for mean in self.means]
        self.variances = [noise**2 / mean.shape[1] for mean in self.means]

    def kl(self) -> Tensor:
        """On the CPU, since Apple GPUs have no float64."""
        parts = zip([mean.cpu() for mean in self.means], self.priors, self.variances, strict=True)
        return torch.stack(
            [(mean.double() - prior).square().sum() / (2 * variance) for mean, prior, variance in parts]
        ).sum()

    def optimizer(self) -> torch.optim.Optimizer:
        parts = zip(self.means, self.variances, strict=True)
        return torch.optim.SGD(
            [{"params": [mean.requires_grad_()], "lr": STEP_SIZE * variance} for mean, variance in parts]
        )


@dataclass(frozen=True)
class BoundTraining:
    """The bound holds for every posterior, so nothing here can make it false."""

    posterior: Posterior
    rule: StochasticRule
    rows: LabelledRows
    features: Callable[[Tensor], Tensor]
    price: float
    """What the bound adds to the KL term."""

    def run(self, steps: int, seed: int) -> None:
        optimizer, generator = self.posterior.optimizer(), torch.Generator().manual_seed(seed)
        schedule, error = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), None
        for _ in progress(range(steps), desc="posterior", unit="step"):
            smooth, observed = self.errors(generator)
            error = observed if error is None else ERROR_MEMORY * error + (1 - ERROR_MEMORY) * observed
            kl = self.posterior.kl()
            optimizer.zero_grad()
            (self.exchange_rate(error, float(kl.detach())) * smooth + kl).backward()
            optimizer.step()
            schedule.step()

    def errors(self, generator: torch.Generator) -> tuple[Tensor, float]:
        """One batch's error under new draws: a smooth stand-in at the exits taken, and the real one."""
        batch = torch.randint(len(self.rows), (min(BATCH_ROWS, len(self.rows)),), generator=generator)
        keys, labels = torch.randint(2**62, batch.shape, generator=generator), self.rows.labels[batch]
        features = self.features(self.rows.keys[batch]).to(self.posterior.means[0].device)
        logits = self.rule.noise.added_to(self.posterior.heads(features).cpu(), keys)
        decisions = route(self.rule.rule, logits.detach(), Rows(keys))
        taken = logits[torch.arange(len(batch)), decisions.exit]
        right = at_label(-nn.functional.softmax(taken / TEMPERATURE, -1), labels).clamp(max=0).neg()
        return 1 - right.mean(), float((decisions.label != labels).double().mean())

    def exchange_rate(self, error: float, kl: float) -> float:
        """The nats of KL that raise the bound as much as one unit of error: n (logit bound - logit error)."""
        n = len(self.rows)
        error = min(max(error, 1 / (n + 1)), n / (n + 1))
        bound = min(kl_inverse(error, (kl + self.price) / n), (n + 1) / (n + 2))
        return n * float(logit(bound) - logit(error))
