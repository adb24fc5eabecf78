"""`certify(…, pretrained=True)` with no overrides, beside a plain loop with a hold-out bound.

The loop is four epochs of AdamW, at a rate that is usual for its model. Both make the default
claims at δ = 0.05. It needs timm or the extra `text`, and downloads the model.

python -m benchmarks.fine_tuning --images cifar10/train --classes airplane bird cat deer
python -m benchmarks.fine_tuning --texts texts.csv
"""

import argparse
import copy
import random
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.io import decode_image
from torchvision.transforms import v2

import pbprior
from pbprior.report.text import markdown_table

_RESNET, _ENCODER = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
Task = tuple[nn.Module, Any, Any, float]
"""The model, the examples, what collates them, and the plain loop's rate."""


def images(folder: Path, classes: list[str], size: int, seed: int) -> Task:
    import timm

    files = [(f, n) for n, name in enumerate(classes) for f in sorted((folder / name).iterdir())]
    model: Any = timm.create_model(_RESNET, pretrained=True, num_classes=len(classes))
    scaling = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    prepare = v2.Compose([v2.Resize(64), v2.ToDtype(torch.float32, scale=True), scaling])
    chosen = random.Random(seed).sample(files, size)
    return model, [(prepare(decode_image(f, "RGB")), n) for f, n in chosen], None, 1e-3


def texts(file: Path, size: int, seed: int) -> Task:
    from transformers import (
        AutoModelForSequenceClassification,
        AutoTokenizer,
        DataCollatorWithPadding,
    )

    frame = pd.read_csv(file).sample(size, random_state=seed)
    numbers, classes = pd.factorize(frame["label"], sort=True)
    tokenizer = AutoTokenizer.from_pretrained(_ENCODER)
    items = [
        {**tokenizer(text, truncation=True, max_length=128), "labels": number}
        for text, number in zip(frame["text"], numbers.tolist(), strict=True)
    ]
    model = AutoModelForSequenceClassification.from_pretrained(_ENCODER, num_labels=len(classes))
    return model, items, DataCollatorWithPadding(tokenizer), 1e-4


def ours(task: Task) -> tuple[float, float]:
    model, items, collate, _ = task
    run = pbprior.certify(model, items, collate_fn=collate, pretrained=True, progress=False)
    exported = run.deployable.best()
    return exported.bound, exported.mean_loss


def plain_loop(task: Task, share: float) -> tuple[float, float]:
    model, items, collate, rate = task
    model, cut = copy.deepcopy(model).train(), int(share * len(items))

    def scored(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if collate is None:
            return model(batch[0]), batch[1]
        labels = batch.pop("labels")
        return model(**batch).logits, labels

    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for _ in range(4):
        for batch in DataLoader(items[:cut], 16, shuffle=True, collate_fn=collate):
            optimizer.zero_grad()
            functional.cross_entropy(*scored(batch)).backward()
            optimizer.step()
    model.eval()
    with torch.no_grad():
        held = map(scored, DataLoader(items[cut:], 16, collate_fn=collate))
        scores, labels = map(torch.cat, zip(*held, strict=True))
    found = pbprior.evaluate(labels.numpy(), scores.argmax(1).numpy())
    return found.bound, found.assessment.tallies["error"].mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", type=Path, help="a folder for each class")
    source.add_argument("--texts", type=Path, help="a CSV file with the columns text and label")
    parser.add_argument("--classes", nargs="+", default=["airplane", "automobile", "bird", "cat"])
    parser.add_argument("--size", type=int, default=600)
    parser.add_argument("--share", type=float, default=0.7, help="what the loop trains on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args, rows = parser.parse_args(), []
    _ = pbprior.certify, pbprior.evaluate  # They are imported lazily, which is not to be timed.
    for seed in args.seeds:
        torch.manual_seed(seed)
        if args.images:
            task = images(args.images, args.classes, args.size, seed)
        else:
            task = texts(args.texts, args.size, seed)
        for name, method, given in (("certify", ours, ()), ("loop", plain_loop, (args.share,))):
            start = time.process_time()
            bound, error = method(task, *given)
            seconds = time.process_time() - start
            rows.append([str(seed), name, f"{bound:.3f}", f"{error:.3f}", f"{seconds:.0f}"])
    print(markdown_table(("seed", "method", "bound", "held-out error", "CPU seconds"), rows))


if __name__ == "__main__":
    main()
