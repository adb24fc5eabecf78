"""Data that stays on a GPU, so that a step copies nothing to it."""

import torch

from pbprior.base.tensors import each, tensors
from pbprior.data.examples import Examples, Tensors

_SHARE_OF_FREE_MEMORY = 0.25


def resident(examples: Examples, device: torch.device) -> Examples:
    """A copy on `device` if it is a GPU with room, and otherwise `examples` itself."""
    if device.type != "cuda" or examples.labels.is_cuda or len(examples) == 0:
        return examples
    if examples.lengths is not None:
        return examples
    each_takes = sum(tensor.nbytes for tensor in tensors(examples.inputs(torch.tensor([0]))))
    if each_takes * len(examples) > _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]:
        return examples
    return copied_to(examples, device)


def copied_to(examples: Examples, device: torch.device) -> Tensors:
    def room_for(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty((len(examples), *tensor.shape[1:]), device=device)

    values = each(room_for, examples.inputs(torch.tensor([0])))
    for batch in examples.in_order():
        for target, part in zip(tensors(values), tensors(batch.inputs), strict=True):
            target[batch.positions] = part.to(device)
    return Tensors(values, examples.labels.to(device))
