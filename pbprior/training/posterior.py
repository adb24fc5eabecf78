"""The LightningModule that trains the posterior, and the prior's scale, against the bound."""

import math
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional

from pbprior.bounds.grids import Option, combined
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.rates import ERROR
from pbprior.compute.graphs import Replayer
from pbprior.compute.inputs import Inputs
from pbprior.compute.ranks import SOLO, Ranks
from pbprior.data.examples import Batch
from pbprior.data.orders import Steps
from pbprior.errors import TUNING, require
from pbprior.gaussian.distributions import DiagonalGaussian, WhitenedKL
from pbprior.gaussian.gibbs import GibbsClassifier
from pbprior.gaussian.prior import Posterior, Prior
from pbprior.settings.sections import PosteriorSettings

REPRICE_EVERY = 20
# If the mean is trained, the variances and λ are updated in every fourth step, to save time.
_WIDTHS_EVERY = 4
# λ is continuous for this part of the steps. Then it is rounded to its grid, and Q adapts to it.
_FREE_VARIANCE = 0.7
_FEWEST_STEPS = 200


def smoothed_error(logits: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Tends to the 0-1 error as the temperature falls, and like it ignores the logits' scale."""
    column = labels.unsqueeze(1)
    margins = logits.gather(1, column).squeeze(1) - logits.scatter(1, column, -math.inf).amax(1)
    return (-margins / (temperature * margins.abs().mean() + 1e-12)).sigmoid().mean()


def _leaves(parts: dict[str, Tensor], trained: bool) -> dict[str, Tensor]:
    return {name: part.detach().requires_grad_(trained) for name, part in parts.items()}


class PosteriorModule(LightningModule):
    """Minimises price·n·R̂ + KL, where the price is the slope of the inequality being certified.

    Q is written in the prior's standard deviations s = √λ·scale: its mean is anchor + s·shift and
    its standard deviation s·exp(log_ratio). The KL then has curvature near 1 in every parameter,
    whatever λ and the network are, so one learning rate serves them all.

    Autograd stops at Q's mean and variance. The rest of the gradient, the KL's included, is
    written out, which saves most of a step's passes over the weights.
    """

    anchor: Tensor
    scale: Tensor
    offset: Tensor
    scratch: Tensor
    nats: Tensor
    kl_weight: Tensor
    cross_entropy: Tensor

    def __init__(
        self,
        gibbs: GibbsClassifier,
        prior: Prior,
        start: Tensor,
        bounder: Bounder,
        settings: PosteriorSettings,
        ranks: Ranks = SOLO,
        cuda_graphs: bool = False,
    ) -> None:
        super().__init__()
        self.automatic_optimization, self.ranks = False, ranks
        self.gibbs, self.prior, self.settings = gibbs, prior.gaussian, settings
        self.bounder, self.grid = bounder, bounder.budget.variances
        mean, scale = self.prior.mean, self.prior.scale
        self.initial_variance = self.grid.nearest(
            settings.initial_variance / scale.square().mean().item()
        )
        # A single λ follows its gradient. Those of the tensors have a closed form.
        self.per_tensor = prior.per_tensor
        self.sizes = gibbs.layout.sizes if prior.per_tensor else [len(mean)]
        # A fixed mean is not rebuilt from a shift, so it stays at the start bit for bit.
        anchor = mean if settings.train_mean else start
        shift = (start - anchor) / (scale * math.sqrt(self.initial_variance.value))
        self.register_buffer("anchor", anchor)
        self.register_buffer("scale", scale[0] if scale.eq(1).all() else scale)
        # Reused by every step, since allocating vectors of this size costs more than filling them.
        self.register_buffer("scratch", anchor.new_empty(3, len(anchor)), persistent=False)
        self.register_buffer("offset", (anchor - mean) / scale)
        self.shift = nn.Parameter(shift, requires_grad=settings.train_mean)
        self.log_ratio = nn.Parameter(torch.zeros_like(shift))
        log_variance = math.log(self.initial_variance.value)
        self.log_variance = nn.Parameter(
            torch.full([len(self.sizes)], log_variance), requires_grad=not prior.per_tensor
        )
        self.kl = WhitenedKL(self.prior).float()
        self.recent_errors: list[Tensor] = []
        self._kls: list[float] = []
        self._widths_every = _WIDTHS_EVERY if settings.train_mean else 1
        # What changes from step to step is in tensors, since a CUDA graph freezes numbers.
        for name, value in (("nats", 0.0), ("kl_weight", 1.0), ("cross_entropy", 0.0)):
            self.register_buffer(name, torch.tensor(value), persistent=False)
        self._variance_is_current = self._warming = self._mixing = False
        self._graphs = cuda_graphs and ranks.size == 1
        self._replayer: Replayer | None = None
        self.price, self.steps, self.status = 0.0, 0, ""

    def configure_optimizers(self) -> Any:
        rate = self.settings.learning_rate
        groups: list[dict[str, Any]] = [
            {"params": [p for p in (self.shift, self.log_ratio) if p.requires_grad]},
            # λ is updated less often, so its learning rate is that many times higher.
            {"params": [self.log_variance], "lr": rate * self._widths_every},
        ]
        self._peaks = [group.get("lr", rate) for group in groups]
        for group, peak in zip(groups, self._peaks, strict=True):
            group["lr"] = self.nats.new_tensor(peak) if self._graphs else peak
        # With the loss in nats, eps = 1 is the KL's curvature. Adam then leaves the weak, noisy
        # gradients of most weights small, where it would otherwise inflate them into KL.
        self.optimizer = torch.optim.Adam(
            groups,
            lr=rate,
            betas=(0.9, 0.99),
            eps=1.0,
            fused=self.device.type in ("cpu", "cuda"),
            capturable=self._graphs and self.device.type == "cuda",
        )
        return self.optimizer

    def training_step(self, steps: Steps, batch_idx: int) -> None:
        if self._graphs and self._replayer is None:
            self._replayer = Replayer(self._replayable_step, self.device)
        for batch in steps.batches:
            self.step(batch.to(self.device))
        if self.settings.train_mean and self.steps >= max(_FEWEST_STEPS, self.settings.steps / 3):
            self.trainer.should_stop |= self.ranks.first(self._stays_at_the_prior())

    def _stays_at_the_prior(self) -> bool:
        """Below one nat and not rising: nothing that Q could learn pays for its KL."""
        return self._kls[-1] < min(1, self._kls[len(self._kls) // 2])

    def step(self, batch: Batch) -> None:
        self._follow_schedule()
        self._widths = widths = self.steps % self._widths_every == 0
        if self._replayer is None or self.steps % REPRICE_EVERY == 0:
            self.set_gradients(batch, reprice=self.steps % REPRICE_EVERY == 0, widths=widths)
            self._descend()
        else:
            free, current = self.log_variance.requires_grad, self._variance_is_current
            path = widths, current, free, self._warming, self._mixing
            self.recent_errors.append(self._replayer(tuple(batch), path).clone())
            self._variance_is_current = not widths
        self.steps += 1

    def _replayable_step(self, batch: tuple[Inputs, Tensor]) -> Tensor:
        """It leaves the module's Python state as it was, as a replay would."""
        current = self._variance_is_current
        self.set_gradients(Batch(*batch, positions=batch[1]), reprice=False, widths=self._widths)
        self._descend()
        self._variance_is_current = current
        return self.recent_errors.pop()

    def _descend(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _follow_schedule(self) -> None:
        settings, (lowest, highest), step = self.settings, self.grid.limits, self.steps
        decay = (1 + math.cos(math.pi * step / settings.steps)) / 2
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = group["lr"].fill_(peak * decay) if self._graphs else peak * decay
        done = (step + 1) / settings.steps
        self._warming, self._mixing = done < settings.warm_up, done < settings.cross_entropy
        if self._warming:
            self.kl_weight.fill_(done / settings.warm_up)
        if self._mixing:
            self.cross_entropy.fill_(1 - done / settings.cross_entropy)
        with torch.no_grad():
            self.log_variance.clamp_(math.log(lowest), math.log(highest))
            rounding = int(_FREE_VARIANCE * settings.steps) if lowest < highest else 0
            if self.per_tensor and step < rounding and step % _WIDTHS_EVERY == 0:
                self._refit_variances()
            if step == rounding:
                rounded = [math.log(option.value) for option in self._grid_variances()]
                self.log_variance.copy_(torch.tensor(rounded)).requires_grad_(False)

    @torch.no_grad()
    def set_gradients(self, batch: Batch, reprice: bool, widths: bool = True) -> None:
        root = self.spread((self.log_variance / 2).exp())
        unit, free = self.scale * root, self.settings.train_mean
        ratio, variance, mean = self.scratch
        if not self._variance_is_current:
            torch.mul(self.log_ratio, 2, out=ratio).exp_()
            torch.mul(ratio, unit.square(), out=variance)
        self._variance_is_current = not widths
        mean = torch.addcmul(self.anchor, unit, self.shift, out=mean) if free else self.anchor
        # A held mean's shift matters only to λ's gradient and to the price.
        is_needed = free or reprice or self.log_variance.requires_grad
        shift = self.shift if free or not is_needed else self.offset / root

        means = _leaves(self.gibbs.layout.unflatten(mean), free)
        variances = _leaves(self.gibbs.layout.unflatten(variance), widths)
        risk = self._surrogate(batch, means, variances)
        if reprice:
            self._reprice(shift, risk)
        if risk.requires_grad:  # Unless the output ignores every random parameter.
            risk.backward(self.nats * batch.weight)

        # From here on, the scratch vectors hold gradients.
        kl_by_shift = self._warmed(self.kl.shift_gradient(shift)) if is_needed else shift
        if free:
            for part in means.values():
                part.zero_() if part.grad is None else part.copy_(part.grad)
            self.shift.grad = torch.addcmul(kl_by_shift, self.ranks.total(mean), unit, out=mean)
        if not widths:
            return
        for part in variances.values():
            part.mul_(0 if part.grad is None else part.grad)
        by_log_variance = self.ranks.total(variance)
        if self.log_variance.requires_grad:
            # Raising λ widens every variance. It also stretches a free mean, whose KL it leaves
            # alone, or shortens a held mean's shift.
            stretch = (mean.dot(shift) if free else 0) - kl_by_shift.dot(shift)
            self.log_variance.grad = (by_log_variance.sum() + stretch / 2).view(1)
        self.log_ratio.grad = self._warmed(self.kl.log_ratio_gradient(ratio)).add_(
            by_log_variance, alpha=2
        )

    @torch.enable_grad()
    def _surrogate(
        self, batch: Batch, means: dict[str, Tensor], variances: dict[str, Tensor]
    ) -> Tensor:
        logits = self.gibbs.training_logits(means, variances, batch.inputs)
        self.recent_errors.append(ERROR.event(logits.argmax(1), batch.labels).float().mean())
        smoothed = smoothed_error(logits, batch.labels, self.settings.temperature)
        if not self._mixing:
            return smoothed
        # Halved, since near the optimum it is about twice the error.
        return smoothed.lerp(functional.cross_entropy(logits, batch.labels) / 2, self.cross_entropy)

    def _warmed(self, kl_gradient: Tensor) -> Tensor:
        return kl_gradient * self.kl_weight if self._warming else kl_gradient

    def _refit_variances(self) -> None:
        """Set each tensor's λ to its best value, the mean of (μ − μ₀)² + σ². Q stays the same."""
        free, before = self.settings.train_mean, self.log_variance.clone()
        shift = self.shift if free else self.offset / self.spread((before / 2).exp())
        moments = (shift.square() + (2 * self.log_ratio).exp()).split(self.sizes)
        self.log_variance.add_(torch.stack([moment.mean() for moment in moments]).log())
        self.log_variance.clamp_(*map(math.log, self.grid.limits))
        change = self.spread((before - self.log_variance) / 2)
        self.shift.mul_(change.exp())
        self.log_ratio.add_(change)
        self._variance_is_current = False

    def spread(self, values: Tensor) -> Tensor:
        """From a value for each λ to one for each weight. A single one is broadcast."""
        if len(values) == 1:
            return values[0]
        return torch.cat([v.expand(size) for v, size in zip(values, self.sizes, strict=True)])

    def candidates(self) -> list[Posterior]:
        """The trained posterior and, if its mean was free, Q = P at a few values of λ."""
        chosen = self._grid_variances()
        with torch.no_grad():
            roots = self.scale.new_tensor([math.sqrt(option.value) for option in chosen])
            unit = self.scale * self.spread(roots)
            mean = self.anchor + unit * self.shift if self.settings.train_mean else self.anchor
            std = unit * self.log_ratio.exp()
        found = [self._posterior(DiagonalGaussian(mean.cpu(), std.cpu()), chosen)]
        if self.settings.train_mean:
            narrowest = self.grid.nearest(self.grid.limits[0])
            for option in dict.fromkeys((chosen[0], self.initial_variance, narrowest)):
                prior = self.prior.diagonal_part(option.value)
                found.append(self._posterior(prior, [option] * len(chosen)))
        return found

    def _posterior(self, gaussian: DiagonalGaussian, variances: list[Option]) -> Posterior:
        each = tuple(variances) if len(variances) > 1 else None
        return Posterior(gaussian, self._summary(variances), each)

    def _summary(self, variances: list[Option]) -> Option:
        return combined(variances, self.sizes) if len(variances) > 1 else variances[0]

    def _grid_variances(self) -> list[Option]:
        logs = self.log_variance.tolist()
        self._require_finite(sum(logs))
        return [self.grid.nearest(math.exp(log)) for log in logs]

    def _reprice(self, shift: Tensor, risk: Tensor) -> None:
        mine = torch.stack([torch.stack(self.recent_errors).mean(), risk])
        error, smoothed = (self.ranks.total(mine) / self.ranks.size).tolist()
        self.recent_errors.clear()
        kl = self.kl(shift, self.log_ratio).item()
        self._require_finite(kl + smoothed)
        kl = max(kl, 0.0)
        self._kls.append(kl)
        variance = self._summary(self._grid_variances())
        self.price = self.bounder.nats_per_error(error, kl, variance)
        self.nats.fill_(self.price * self.bounder.budget.n / self.ranks.size)
        estimate = self.bounder.bound(error, kl, variance)[0]
        self.status = f"bound ≈ {estimate:.4f}, KL {kl:.1f}"
        if self.logger:
            curves = {
                "estimated_bound": estimate,
                "error": error,
                "smoothed_error": smoothed,
                "kl": kl,
                "log10_prior_variance": math.log10(variance.value),
            }
            named = {f"posterior/{name}": value for name, value in curves.items()}
            self.logger.log_metrics(named, self.steps)

    def _require_finite(self, value: float) -> None:
        require(
            math.isfinite(value),
            f"The posterior's training diverged by step {self.steps}. "
            f"Lower posterior.learning_rate from {self.settings.learning_rate}. {TUNING}",
        )
