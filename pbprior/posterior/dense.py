"""Local reparameterisation: a fresh draw per example, at the cost of a second matrix product.

For Gaussian weights, a dense layer's outputs for one input x are independent Gaussians with mean
μx and variance σ²x². Sampling them is exactly a draw of the weights, provided that those weights
are used for nothing else in that example. This module checks that on every forward pass.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pbprior.base.errors import PBPriorError
from pbprior.base.tensors import Inputs, count, each
from pbprior.networks import forward
from pbprior.networks.tracing import METADATA


class NotDenseError(PBPriorError):
    """A random parameter was used in some other way than once, by a dense layer, per example."""

    def __str__(self) -> str:  # Shown if a batch fails after the probes have passed.
        return (
            "The network uses its weights differently from one batch to the next. "
            "Make forward() take the same path for every input."
        )


class DenseSampler(TorchFunctionMode):
    """Samples logits for one batch. It sees every torch call, so it misses no use of a weight.

    The first random layer's mean and variance are the same in every pass, and are computed once.
    """

    def __init__(
        self,
        network: nn.Module,
        means: Mapping[str, Tensor],
        variances: Mapping[str, Tensor],
        inputs: Inputs,
    ) -> None:
        super().__init__()
        self.network, self.inputs, self.examples = network, inputs, count(inputs)
        self.ids = {name: id(network.get_parameter(name)) for name in means}
        self.moments = {key: (means[name], variances[name]) for name, key in self.ids.items()}
        self._first_layer: dict[str, Tensor] = {}

    def mean_logits(self) -> Tensor:
        return self._run(noisy=False, generator=None)

    def sample_logits(self, generator: torch.Generator | None) -> Tensor:
        return self._run(noisy=True, generator=generator)

    def _run(self, noisy: bool, generator: torch.Generator | None) -> Tensor:
        self._noisy, self._generator, self._unused = noisy, generator, set(self.moments)
        inputs = each(Tensor.clone, self.inputs)  # The network may change them in place.
        with self:
            output = forward.output(self.network, inputs)
        if self._unused:
            raise NotDenseError
        return forward.as_logits(output, self.examples, self.network)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not any(id(leaf) in self.moments for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        result = func(*args, **kwargs)
        if not isinstance(result, METADATA):
            raise NotDenseError
        return result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        one_row_each = input.dim() == 2 and len(input) == self.examples
        if id(input) in self.moments or not one_row_each or weight.dim() != 2:
            raise NotDenseError
        if debug_unwrap(input) is not input:  # Under vmap, each row hides several uses.
            raise NotDenseError
        known = self._first_layer if len(self._unused) == len(self.moments) else {}
        weight_mean, weight_variance = self._take(weight)
        bias_mean, bias_variance = self._take(bias)
        if bias_variance is not None and bias_variance.shape != weight.shape[:1]:
            raise NotDenseError  # One bias would be shared between the outputs.
        if "mean" not in known:
            known["mean"] = functional.linear(input, weight_mean, bias_mean)
        mean = known["mean"]
        if not self._noisy:
            return mean.clone()  # The next layer may work in place.
        if "std" not in known:
            known["std"] = self._std(input, weight_variance, bias_variance)
        return torch.addcmul(mean, known["std"], self._noise(mean))

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, device=like.device)

    def _std(self, input: Tensor, weight_variance: Tensor | None, bias_variance: Any) -> Tensor:
        if weight_variance is None:
            return bias_variance.sqrt()
        squares = input.square()
        if weight_variance.size(1) == 1:  # See `compact`.
            squares = squares.sum(1, keepdim=True)
        return functional.linear(squares, weight_variance, bias_variance).sqrt_()

    def _take(self, parameter: Tensor | None) -> tuple[Any, Any]:
        """The parameter's mean, and its variance if it is random."""
        if id(parameter) not in self.moments:
            return parameter, None
        if id(parameter) not in self._unused:
            raise NotDenseError
        self._unused.remove(id(parameter))
        return self.moments[id(parameter)]


class ExplainedSampler(DenseSampler):
    """Also finds, for each example, real weights that give its sampled outputs.

    An output that deviates by d from its mean has the variance s² = σ²·x² + σ_b². Given d, the
    likeliest weights are μ + σ²x·d/s², and they give exactly that output. If the whole network
    then agrees with the sampler, each layer's row i served example i and nothing else.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._weights: dict[int, Callable[[int], Tensor]] = {}

    def weights_for(self, row: int) -> dict[str, Tensor]:
        return {name: self._weights[key](row) for name, key in self.ids.items()}

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        sampled, x = super()._linear(input, weight, bias), input.clone()
        moments: Any = [self.moments.get(id(part), (part, None)) for part in (weight, bias)]
        (mean, variance), (bias_mean, bias_variance) = moments
        spread = self._std(x, variance, bias_variance).square()
        step = ((sampled - functional.linear(x, mean, bias_mean)) / spread).nan_to_num(0, 0, 0)
        self._weights[id(weight)] = lambda row: mean + variance * torch.outer(step[row], x[row])
        self._weights[id(bias)] = lambda row: bias_mean + bias_variance * step[row]
        return sampled


class RoughDenseSampler(DenseSampler):
    """For training only: each output's variance is exact on average over the batch.

    An example gets that average, scaled by its squared norm, which saves a matrix product.
    """

    def _noise(self, like: Tensor) -> Tensor:
        half = super()._noise(like[::2])  # Antithetic noise halves the cost of drawing.
        return torch.cat([half, -half[: len(like) // 2]])

    def _std(self, input: Tensor, weight_variance: Tensor | None, bias_variance: Any) -> Tensor:
        variance: Any = 1e-20  # The root's slope is infinite at 0.
        if bias_variance is not None:
            variance = variance + bias_variance
        if weight_variance is not None:
            squares = input.square()
            typical = squares.detach().mean(0)
            lengths = squares.sum(1) / (typical.sum() + 1e-20)
            variance = torch.outer(lengths, weight_variance @ typical) + variance
        return variance.sqrt()


def compact(variance: Tensor) -> Tensor:
    """Reduces a matrix with constant rows to one column, which saves a matrix product."""
    if variance.dim() == 2 and torch.equal(variance, variance[:, :1].expand_as(variance)):
        return variance[:, :1].contiguous()
    return variance
