"""The command line. `--help` and `--version` are answered here, and import nothing else."""

from argparse import ArgumentParser
from collections.abc import Sequence

COMMANDS = {
    "fit": "Train a network and certify it.",
    "export": "Write one network of a run, with a certificate for exactly its weights.",
    "predict": "Classify new inputs with an exported network.",
    "evaluate": "Certify any model from its predictions on a test set. Running it declares that "
    "the test set played no part in training or choosing the model.",
    "plan": "Say how many labelled examples a wanted bound needs.",
    "verify": "Redo a certificate's arithmetic, and check any weights beside it. Needs no data.",
    "monitor": "Say whether a growing log of labelled rows breaks a certificate's promise. It may "
    "be run after every row. It exits with 2 if so.",
    "validate": "Certify a run's stored posteriors again, with fresh draws.",
    "audit": "Build the priors again with the bound set replaced, and compare. Writes nothing.",
    "compare": "Put several runs in one figure and one table.",
}


def overview(args: Sequence[str]) -> None:
    """For arguments that begin with no command. It prints the help, the version or an error."""
    from importlib.metadata import version

    parser = ArgumentParser(
        prog="pbprior", description="Train a neural network, and prove how often it will be wrong."
    )
    parser.add_argument("--version", action="version", version=f"pbprior {version('pbprior')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(args or ["--help"])
