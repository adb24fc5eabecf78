"""The Gibbs classifier: a network whose random parameters are drawn afresh for each example."""

import copy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.overrides import TorchFunctionMode

from pbprior.base.devices import SMALLEST_BATCH, batch_size_for, full_precision, working_bytes
from pbprior.base.tensors import Inputs, count, each, split, take
from pbprior.bounds.risks import ERROR_RISK, Risk
from pbprior.data.examples import Examples
from pbprior.networks import forward
from pbprior.networks.layout import Layout
from pbprior.networks.preparation import with_dense_gradients
from pbprior.posterior.dense import DenseSampler, ExplainedSampler, RoughDenseSampler, compact
from pbprior.priors.gaussian import DiagonalGaussian


class GibbsClassifier:
    """Holds a private copy of `network` in eval mode.

    Its buffers, and its parameters outside `layout`, never change: they are part of the prior.
    It is not an `nn.Module`, so that no Trainer can switch it to training mode.
    """

    def __init__(
        self,
        network: nn.Module,
        layout: Layout,
        probe: Examples,
        device: torch.device,
        block_size: int = 1,
        risk: Risk = ERROR_RISK,
    ) -> None:
        self.network = copy.deepcopy(network).to(device).eval().requires_grad_(False)
        with_dense_gradients(self.network)
        self.layout, self.device, self.risk = layout, device, risk
        self._places = layout.places(self.network)
        inputs = probe.batch(torch.arange(7) % len(probe)).to(device).inputs
        self.is_dense = all(map(self._passes_as_dense, (inputs, take(inputs, slice(1)))))
        self.block_size = 1 if self.is_dense else block_size
        self._vectorised = not self.is_dense and block_size == 1 and self._vmap_agrees(inputs)
        self._recurrent = any(isinstance(m, nn.RNNBase) for m in self.network.modules())
        self._recomputes = recomputes(self.network, inputs)
        self.batch_size = SMALLEST_BATCH
        # Memory cannot be measured inside attention and recurrent layers, or if padding varies.
        opaque = (nn.MultiheadAttention, nn.RNNBase)
        if probe.lengths is None and not any(isinstance(m, opaque) for m in network.modules()):
            run = partial(forward.logits, self.network)
            self.batch_size = batch_size_for(run, inputs, working_bytes(device))

    def logits_at(self, weights: Tensor, inputs: Inputs) -> Tensor:
        return self._call(self.layout.unflatten(weights), inputs)

    def passes_under(
        self, posterior: DiagonalGaussian, generator: torch.Generator
    ) -> Callable[[Inputs], Iterator[Tensor]]:
        """A function that yields a batch's logits: under Q's mean first, and then in each pass.

        In each pass, each block of `block_size` examples gets an exact, independent draw.
        """
        posterior = DiagonalGaussian(posterior.mean.to(self.device), posterior.std.to(self.device))

        def general(inputs: Inputs) -> Iterator[Tensor]:
            sample = self._chunked if self._vectorised else self._looped
            yield self.logits_at(posterior.mean, each(Tensor.clone, inputs))
            while True:
                yield sample(posterior, each(Tensor.clone, inputs), generator)

        if not self.is_dense:
            return general
        means, stds = self.layout.unflatten(posterior.mean), self.layout.unflatten(posterior.std)
        variances = {name: compact(std.square()) for name, std in stds.items()}

        def dense(inputs: Inputs) -> Iterator[Tensor]:
            sampler = DenseSampler(self.network, means, variances, inputs)
            yield sampler.mean_logits()
            while True:
                yield sampler.sample_logits(generator)

        return dense

    def training_logits(
        self, means: Mapping[str, Tensor], variances: Mapping[str, Tensor], inputs: Inputs
    ) -> Tensor:
        """Differentiable, and not for certificates: the noise only approximates Q's."""
        with KeepingActivations() if self._recomputes else nullcontext():
            return self._training_logits(means, variances, inputs)

    def _training_logits(
        self, means: Mapping[str, Tensor], variances: Mapping[str, Tensor], inputs: Inputs
    ) -> Tensor:
        if self.is_dense:
            return RoughDenseSampler(self.network, means, variances, inputs).sample_logits(None)
        weights = {  # One draw for the whole batch. The root's slope is infinite at 0.
            name: torch.addcmul(mean, (variances[name] + 1e-30).sqrt(), torch.randn_like(mean))
            for name, mean in means.items()
        }
        cudnn = torch.backends.cudnn.enabled
        # cuDNN's recurrent layers have no gradient in eval mode.
        torch.backends.cudnn.enabled = cudnn and not self._recurrent
        try:
            return self._call(weights, inputs)
        finally:
            torch.backends.cudnn.enabled = cudnn

    def _call(self, weights: Mapping[str, Tensor], inputs: Inputs) -> Tensor:
        placed = {place: weights[name] for place, name in self._places.items()}
        return forward.logits(self.network, inputs, placed)

    def _looped(
        self, posterior: DiagonalGaussian, inputs: Inputs, generator: torch.Generator
    ) -> Tensor:
        blocks = split(inputs, self.block_size)
        return torch.cat(
            [self.logits_at(self._draw(posterior, 1, generator)[0], b) for b in blocks]
        )

    def _chunked(
        self, posterior: DiagonalGaussian, inputs: Inputs, generator: torch.Generator
    ) -> Tensor:
        chunks = split(inputs, max(1, working_bytes(self.device) // (4 * self.layout.size)))
        return torch.cat(
            [self._mapped(self._draw(posterior, count(c), generator), c) for c in chunks]
        )

    def _mapped(self, weights: Tensor, inputs: Inputs) -> Tensor:
        """Row i of `weights` on example i."""
        alone = each(lambda tensor: tensor.unsqueeze(1), inputs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return vmap(self._call)(self.layout.unflatten(weights), alone).squeeze(1)

    @torch.no_grad()
    def _vmap_agrees(self, inputs: Inputs) -> bool:
        """vmap cannot run every network, for instance one with an LSTM or a branch on its data."""
        mean = self.layout.flatten(dict(self.network.named_parameters()))
        nearby = DiagonalGaussian(mean, torch.full_like(mean, 0.01))
        weights = self._draw(nearby, count(inputs), torch.Generator(self.device))
        looped = torch.cat(
            [self.logits_at(*pair) for pair in zip(weights, split(inputs, 1), strict=True)]
        )
        try:
            return torch.allclose(self._mapped(weights, inputs), looped, rtol=1e-2, atol=1e-3)
        except Exception:  # Whatever the cause, a loop is exact too.
            return False

    def _draw(self, posterior: DiagonalGaussian, rows: int, generator: torch.Generator) -> Tensor:
        noise = torch.randn(rows, self.layout.size, generator=generator, device=self.device)
        return torch.addcmul(posterior.mean, posterior.std, noise, out=noise)

    @torch.no_grad()
    def _passes_as_dense(self, inputs: Inputs) -> bool:
        """Does each example get the output of real weights that explain its sampled noise?"""
        stream = torch.Generator(self.device)
        mean = self.layout.flatten(dict(self.network.named_parameters()))
        spread = 0.2 * mean.square().mean().sqrt() + 0.01
        mean = self._draw(DiagonalGaussian(mean, spread.expand_as(mean)), 1, stream)[0]
        std = spread * (0.5 + torch.rand(len(mean), generator=stream, device=self.device))
        moments = map(self.layout.unflatten, (mean, std.square()))
        try:
            sampler = ExplainedSampler(self.network, *moments, inputs)
            with full_precision(self.device):
                sampled = sampler.sample_logits(stream)
                real = [
                    self._call(sampler.weights_for(row), each(Tensor.clone, example))
                    for row, example in enumerate(split(inputs, 1))
                ]
        except Exception:  # Whatever the cause, the general path is exact.
            return False
        return bool((torch.cat(real) - sampled).abs().max() <= 1e-3 * sampled.abs().max())


def recomputes(network: nn.Module, inputs: Inputs) -> bool:
    """Does any of its modules run inside `torch.utils.checkpoint`?"""
    files: set[str] = set()

    def note(*_: Any) -> None:
        files.update(
            frame.f_globals.get("__name__", "")
            for frame, _ in traceback.walk_stack(sys._getframe())
        )

    hooks = [module.register_forward_pre_hook(note) for module in network.modules()]
    try:
        with torch.no_grad():
            forward.output(network, each(Tensor.clone, inputs))
    finally:
        for hook in hooks:
            hook.remove()
    return "torch.utils.checkpoint" in files


class KeepingActivations(TorchFunctionMode):
    """Saves every activation. These hooks are the innermost, so they override a checkpoint's."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return func(*args, **(kwargs or {}))
