"""Is the network of `certify` as accurate as that of a project's own Trainer on the same S_k?

    python -m benchmarks.own_loop [SEEDS]

The project is docs/examples/image_project.py. Both are scored on the 7,000 images of the sample
that neither has met.
"""

import sys
import time
from statistics import mean, stdev
from tempfile import TemporaryDirectory

import lightning
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

import pbprior
from docs.examples.image_project import Classifier, DigitData, Digits, trainer_options


def certified(seed: int, folder: str) -> tuple[nn.Module, pbprior.Certificate]:
    config = {"trainer": trainer_options()}
    found = pbprior.certify(
        Classifier, DigitData(), seed=seed, config=config, run_dir=folder, progress=False
    )
    network = pbprior.load(folder, Classifier).module
    assert network is not None
    return network, found


def own(seed: int, folder: str, rows: list[int]) -> nn.Module:
    """The best checkpoint of the project's own Trainer, on these rows of its training set."""
    data = DigitData()
    data.setup("fit")
    data.train = Subset(data.train, rows)
    lightning.seed_everything(seed, verbose=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(**trainer_options() | quiet, default_root_dir=folder)
    trainer.fit(Classifier(), data.train_dataloader(), data.val_dataloader())
    return Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)  # type: ignore[union-attr]


def main(seeds: int) -> None:
    data = DigitData()
    data.setup("fit")
    unused = Subset(Digits("train", data.test.transform), range(5000, 10_000))
    images, labels = next(iter(DataLoader(ConcatDataset([unused, data.test]), 7000)))
    split = pbprior.SplitDataModule.from_dataset(DigitData())

    @torch.no_grad()
    def percent_wrong(network: nn.Module) -> float:
        return 100 * (network.cpu().eval()(images).argmax(1) != labels).double().mean().item()

    results = []
    for seed in range(seeds):
        with TemporaryDirectory() as ours, TemporaryDirectory() as theirs:
            start = time.process_time()
            network, found = certified(seed, ours)
            middle = time.process_time()
            plain = own(seed, theirs, split.order[: split.prior_size(found.best.k)].tolist())
            seconds = middle - start, time.process_time() - middle
        results.append((100 * found.bound, percent_wrong(network), percent_wrong(plain), *seconds))
        print(f"seed {seed}, k = {found.best.k}:", *(f"{x:.2f}" for x in results[-1]), flush=True)
    names = "bound, %", "error of certify, %", "own error, %", "CPU s of certify", "own CPU s"
    for name, values in zip(names, zip(*results, strict=True), strict=True):
        print(f"{name}: mean {mean(values):.2f}, standard deviation {stdev(values):.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
