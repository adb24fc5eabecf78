"""`pbprior fit --help`: the common options. The parser's own help, with all, is `--help_all`."""

from argparse import ArgumentParser, _HelpAction
from textwrap import fill
from typing import Any

from pbprior.cli import COMMANDS
from pbprior.presets import presets

_COMMON = """\
  pbprior {command} --config table --data.source loans.csv --data.label repaid
  pbprior {command} --config images --data.source photos

The run:
  --config PRESET|FILE     Give several to lay one over another. With none, the
                           paper's method runs on a sample of MNIST.
  --run_dir FOLDER         A new folder. By default runs/<date and time>.
  --resume                 Go on with a run that was stopped.
  --details true           Print the other bounds and every assumption too.
  --seed_everything N      Drives the initial weights, training and the draws.

The data:
  --data.source PATH       A CSV, Parquet, JSON Lines, xlsx or npz file, or a
                           folder with a folder of images for each class.
  --data.label COLUMN      The column to predict.
  --data.ignore COLUMNS    Columns to leave out, such as identifiers.
  --data.categorical COLUMNS
                           Columns whose numbers are names, such as postcodes.
  --data.group COLUMN      Each row's patient or customer. A group counts once.
  --data.time COLUMN       Train on the earliest rows, and count the latest.
  --data.independent true  Declare the rows independent, although some repeat.
  --data.limit N           Use only N examples, as when you try settings.
                           Tuning on all the data makes the bound false.

The promise:
  --delta D                The chance that it is false. By default 0.05.
  --claims NAMES           Any of error, recall, precision, f1 and auc.
  --by COLUMN              Repeat the claims for each subgroup.
  --target.positive CLASS  With --target.recall R, find that share of a class.
  --target.coverage C      Intervals or sets that hold that share of the labels.
  --risk.kind KIND         Another loss than the error, such as absolute_error.
  --risk.limit L           The largest loss that is counted.
  --family_size N          Pay for keeping the best of N configurations.

Training:
  --network CLASS          The import path of your own network.
  --pretrained true        Declare that these examples did not shape its weights.
  --trainer.max_epochs N   The most epochs of any stage.
  --sgd.learning_rate R    The rate, or the peak of its cycle.
  --trainer.accelerator A  cpu, gpu or auto.
  --ks FRACTIONS           The shares of the data to train on, such as 0.5 0.8.
  --certify all            Also train a posterior, for the PAC-Bayes bound.

The rest:
  --help_all               Every option. docs/settings.md lists them too.
  --print_config           Every setting's value, as a file for --config.
"""


class ShortHelp(_HelpAction):
    """`const` is the command."""

    def __init__(self, const: str, **options: Any) -> None:
        super().__init__(**options)
        self.const = const

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"usage: {parser.usage}", fill(COMMANDS[self.const], 80), sep="\n\n", end="\n\n")
        print(_COMMON.format(command=self.const))
        print(fill(f"Presets: {', '.join(presets())}.", 80, break_on_hyphens=False))
        parser.exit()
