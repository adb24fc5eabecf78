"""Small data sets and quick settings."""

import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import pbprior
from pbprior.base.ranks import SOLO
from pbprior.data.readers import published
from pbprior.data.readers.sources import load_source
from pbprior.data.reading import Reading
from pbprior.posterior.monte_carlo import GibbsCounter, in_whole_blocks

CPU = torch.device("cpu")


def slow_for(cases, *slow):
    """For `parametrize`: the default run leaves these cases out."""
    assert set(slow) <= set(cases)
    return [pytest.param(case, marks=[pytest.mark.slow] * (case in slow)) for case in cases]


def slow_except(cases, *quick):
    assert set(quick) <= set(cases)
    return slow_for(cases, *(case for case in cases if case not in quick))


def sample_arrays(count):
    """Real digits at half their size, which keeps the networks small."""
    train = load_source("sample", Reading()).train
    return train.pixels[:count, 0, ::2, ::2].numpy().copy(), train.labels[:count].numpy().copy()


def idx_bytes(array):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx_folder(folder, train, test=None, packed=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(published.TRAIN + published.TEST, (*train, *(test or ())), strict=False):
        content = idx_bytes(array)
        if packed:
            (folder / f"{name}.gz").write_bytes(gzip.compress(content))
        else:
            (folder / name).write_bytes(content)
    return folder


def quick_config(**sections):
    """For `config=`: the paper's protocol, as a bare `fit` has it, in a few steps."""
    base = {
        "ks": [0.5],
        "headline": "gibbs",
        "sgd": {
            "optimizer": "sgd",
            "learning_rate": 0.1,
            "weight_decay": 0,
            "schedule": "constant",
            "target_error": None,
        },
        "prior": {"kind": "snapshot", "min_steps": 0, "variances": None},
        "posterior": {"steps": 10, "batch_size": 50},
        "bound": {"inequality": "linear"},
        "monte_carlo": {"max_trials": 600},
        "trainer": {"accelerator": "cpu", "max_epochs": 2},
    }
    for name, value in sections.items():
        base[name] = base.get(name, {}) | value if isinstance(value, dict) else value
    return base


def count_gibbs_errors(gibbs, posterior, examples, passes, seed, ranks=SOLO):
    counter = GibbsCounter(gibbs, posterior, passes, seed, ranks)
    for batch in in_whole_blocks(gibbs, examples, ranks):
        counter.update(batch)
    return counter.compute()


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def write_image_folder(folder, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{number:04}.png")
    return folder


def stored_run(network, data, folder, /, **sections):
    """A quick run from the network's own weights."""
    config = quick_config(**sections)
    return pbprior.certify(
        network, data, config=config, pretrained=True, run_dir=folder, progress=False
    )


def stored_weights(folder, name):
    """Such as "sgd" or "k0.5/prior", without the prefix that a prior's network has."""
    found = load_file(folder / f"{name}.safetensors")
    return {key.removeprefix("network."): tensor for key, tensor in found.items()}


def with_stored(certificate, folder):
    """Stores the certificate without its report, which is slow to draw."""
    folder.mkdir()
    (folder / "certificate.json").write_text(certificate.to_json())
    return certificate
