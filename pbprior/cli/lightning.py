"""The LightningCLI. Its commands replace the Trainer's, because a run has several stages."""

import json
import re
import secrets
import sys
from argparse import SUPPRESS
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace, set_parsing_settings
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from omegaconf.errors import OmegaConfBaseException
from torch import nn

from pbprior import fit, leak_audit, networks, validate
from pbprior.base.errors import PBPriorError, one_line, one_message, require
from pbprior.cli import COMMANDS
from pbprior.cli.options import is_listed, names_in, twice
from pbprior.cli.short_help import ShortHelp
from pbprior.deploy.export import Choice, Format, export_from_files
from pbprior.networks.factory import FROM_DATA
from pbprior.presets import TEXT_LISTS, implied_by, presets, read_config
from pbprior.report import text
from pbprior.resuming import default_folder, stored_config
from pbprior.settings import NETWORK, OF_NEW_ROWS, SECTIONS, TRAINER, DataSettings, Settings
from pbprior.training.launch import naming_lost_ranks
from pbprior.training.request import Request
from pbprior.training.trainers import Trainers

_OWN_NETWORK = "The import path of the stored network's class, if it is your own."
_DETAILS = "Also print the other bounds, and every assumption and warning."


class _Parser(LightningArgumentParser):
    def format_help(self, *args: Any) -> str:
        """Leaves out the hundreds of `nn.Module` subclasses that happen to be imported."""
        return re.sub(r",\s+known\s+subclasses:[^)]*", "", super().format_help(*args))

    def get_defaults(self, *args: Any, **kwargs: Any) -> Namespace:
        """Leaves out the default network's arguments, which another class would inherit."""
        defaults = super().get_defaults(*args, **kwargs)
        defaults.pop("network.init_args", None)
        return defaults

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Leaves out the usage text, whose eighty options would bury the message."""
        if not self.exit_on_error:
            super().error(message, ex)
        command = self.prog.replace(" [options]", "")
        sys.stderr.write(f"error: {one_message(message)}\nSee {command} --help.\n")
        self.exit(2)


class PBPriorCLI(LightningCLI):
    """Train a neural network, and prove how often it will be wrong."""

    def __init__(self, args: list[str]) -> None:
        # So that ${sgd.learning_rate} means the same inside a subcommand as in a file.
        set_parsing_settings(omegaconf_absolute_to_relative_paths=True)
        self.command = args[0]
        super().__init__(
            args=normalised(args),
            run=False,
            parser_class=_Parser,
            parser_kwargs={
                "prog": "pbprior",
                "description": self.__doc__,
                "parser_mode": "omegaconf+",
            },
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def setup_parser(self, add_subcommands: bool, main_kwargs: dict[str, Any], _: Any) -> None:
        self.parser = self.init_parser(**main_kwargs)
        commands = self.parser.add_subcommands()
        # Only this command's parser is built, since one with a Trainer's options is slow to build.
        if self.command in ("fit", "audit"):
            self.command_parser = _run_parser(self.command)
        else:
            self.command_parser = self.parser_class(description=COMMANDS[self.command])
            _ARGUMENTS[self.command](self.command_parser)
        commands.add_subcommand(self.command, self.command_parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except OmegaConfBaseException as error:
            key = str(error.full_key).partition(".")[2] or error.full_key
            raise PBPriorError(
                f"The ${{reference}} in {key} cannot be resolved. Name a setting that exists, such "
                "as ${trainer.max_epochs}, or give the value itself."
            ) from error
        self.config["seed_everything"] = False  # Each stage derives its own seed instead.

    def instantiate_classes(self) -> None:
        """Each command builds what it needs, in an order that reports bad input early."""

    def run_command(self) -> None:
        with naming_lost_ranks():
            _COMMANDS[self.command](self.config[self.command], self.command_parser)


@cache  # Building it takes as long as a tiny run.
def _run_parser(name: str) -> LightningArgumentParser:
    """For fit, and for audit, so that a run's command or its config.yaml can be audited."""
    parser = _Parser(
        description=f"{COMMANDS[name]} Presets for --config: {', '.join(presets())}.",
        parser_mode="omegaconf+",
        dump_header=None,
        usage=f"pbprior {name} [--config PRESET|FILE] [--print_config] [--SETTING VALUE ...]",
        add_help=False,
    )
    parser.add_argument("-h", "--help", action=ShortHelp, const=name, help="The common options.")
    parser.add_argument("--help_all", action="help", help="Every option.")
    parser.add_argument("-c", "--config", action="config", help="A preset, or a YAML file.")
    parser.add_argument(
        "--seed_everything",
        type=bool | int,
        default=0,
        help="Drives the initial weights, training and the draws. With true, a random seed.",
    )
    folder = "A new folder. With null, runs/<date and time>."
    resume = "Go on with the run in --run_dir, or the latest one with these settings."
    parser.add_argument("--run_dir", type=str | None, help=folder if name == "fit" else SUPPRESS)
    parser.add_argument("--resume", action="store_true", help=resume if name == "fit" else SUPPRESS)
    parser.add_argument("--details", type=bool, default=False, help=_DETAILS)
    parts = {"seed", "network", "trainer", *SECTIONS}
    parser.add_class_arguments(Settings, skip=parts, as_group=False, instantiate=False)
    for section, kind in SECTIONS.items():
        parser.add_class_arguments(kind, section, instantiate=False)
    parser.add_subclass_arguments(
        nn.Module,
        "network",
        instantiate=False,
        skip=set(FROM_DATA),
        default=dict(NETWORK),
        help=f"{', '.join(networks.__all__)}, or the import path of your own class.",
    )
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{option}": value for option, value in TRAINER.items()})
    return parser


def _add_moved_data(parser: LightningArgumentParser) -> None:
    parser.add_argument("--data.source", type=str | None, help="If the run's data has moved.")
    parser.add_argument("--data.root", type=str | None, help="If the run's data has moved.")


def _add_validate(parser: LightningArgumentParser) -> None:
    parser.add_argument("--run_dir", type=str, required=True, help="A finished run.")
    parser.add_argument("--seed_everything", type=int | None, help="With null, a random seed.")
    _add_moved_data(parser)
    parser.add_argument("--data.encoding", type=str | None, help="If the run does not name it.")
    parser.add_argument("--network", type=str | None, help=_OWN_NETWORK)
    parser.add_argument("--trainer.accelerator", type=str, default="auto")
    parser.add_argument("--trainer.devices", type=list[int] | str | int, default=1)
    parser.add_argument("--trainer.num_nodes", type=int, default=1)
    parser.add_argument("--trainer.enable_progress_bar", type=bool, default=True)


def _add_export(parser: LightningArgumentParser) -> None:
    parser.add_argument("--run_dir", type=str, required=True, help="A finished run.")
    parser.add_argument(
        "--output", type=str | None, help="A new folder. With null, one inside the run."
    )
    parser.add_argument(
        "--classifier",
        type=Choice,
        default="best",
        help="drawn is one draw from the posterior, prior the prior's mean, and best the one "
        "of those with the lower bound. sgd is the SGD solution, and needs --unlabelled.",
    )
    parser.add_argument(
        "--format",
        type=Format,
        default="torch",
        help="onnx writes model.onnx, which goes from raw inputs to the decision, and onnx-int8 "
        "does so with 8-bit weights. Its errors are counted again, on the run's data.",
    )
    parser.add_argument(
        "--unlabelled",
        type=str | None,
        help="New inputs from the same distribution: a file, a folder, or test for the run's "
        "test split. Labels are ignored.",
    )
    parser.add_argument("--network", type=str | None, help=_OWN_NETWORK)
    parser.add_argument(
        "--fixed.weights", type=str | None, help="Certify these weights, however trained."
    )
    parser.add_argument("--fixed.network", type=str | None, help="Their class, if not the run's.")
    parser.add_argument("--fixed.init_args", type=dict[str, Any] | None, help="Its arguments.")
    others = {setting.name for setting in fields(DataSettings)} - set(OF_NEW_ROWS)
    parser.add_class_arguments(DataSettings, "data", skip=others, instantiate=False)
    _add_moved_data(parser)
    parser.add_argument("--progress", type=bool, default=True, help="Show progress bars.")
    parser.add_argument("--details", type=bool, default=False, help=_DETAILS)


_ARGUMENTS = {"validate": _add_validate, "export": _add_export}


def _fit(config: Namespace, parser: ArgumentParser) -> None:
    require(
        not (config.resume and isinstance(config.seed_everything, bool)),
        "A run with a random seed resumes from its own settings: add --config RUN/config.yaml.",
    )
    request = _request(config, parser)
    ranks = request.trainers.ranks
    if config.run_dir:
        run_dir = _path(config.run_dir)
    else:
        run_dir = ranks.on_first(lambda: default_folder(stored_config(request), config.resume))

    def say(message: str) -> None:
        if ranks.is_first:
            print(one_line(message), file=sys.stderr)

    record = fit.fit(request, run_dir, config.resume, say)
    if ranks.is_first:
        network = request.settings.network["class_path"]
        own = None if network.startswith(networks.__name__) else network
        print(text.written(record, run_dir, config.details, own))


def _validate(config: Namespace, _: ArgumentParser) -> None:
    moved = {name: value for name, value in config.data.items() if value is not None}
    trainers = Trainers(config.trainer.as_dict())
    stored, fresh = validate.validate(
        _path(config.run_dir), moved, config.network, config.seed_everything, trainers
    )
    if trainers.ranks.is_first:
        print(text.revalidation(stored, fresh))


def _audit(config: Namespace, parser: ArgumentParser) -> None:
    request = _request(config, parser)
    found = leak_audit.audit_request(request)
    if request.trainers.ranks.is_first:
        print(found)


def _export(config: Namespace, _: ArgumentParser) -> None:
    output, record = export_from_files(
        run_dir=config.run_dir,
        output=config.output,
        classifier=config.classifier,
        format=config.format,
        unlabelled=config.unlabelled,
        network=config.network,
        fixed=config.fixed.as_dict(),
        data=config.data.as_dict(),
        progress=config.progress,
    )
    own = None if record.conversion else config.fixed.network or config.network
    print(text.written(record, output, config.details, own))


def _request(config: Namespace, parser: ArgumentParser) -> Request:
    settings = Settings.of(yaml.safe_load(parser.dump(config, skip_none=False)))
    request = Request.of(settings, trainer=vars(parser.instantiate_classes(config).trainer))
    if isinstance(config.seed_everything, bool):
        seed = request.trainers.ranks.first(secrets.randbelow(2**32))
        return replace(request, settings=replace(settings, seed=seed))
    return request


_COMMANDS = {
    "fit": _fit,
    "validate": _validate,
    "audit": _audit,
    "export": _export,
}


def _path(given: str) -> Path:
    return Path(given).expanduser()


_CONFIG = ("--config", "-c")
_LISTS = ("ks", "claims", "prior.variances", "posterior.parameters", *TEXT_LISTS)
_COLUMNS = ("by", "data.group", "data.label", "data.time")


def normalised(args: list[str]) -> list[str]:
    """Each file of settings is read here, and a list needs no brackets."""
    result: list[str] = []
    rest = list(args)
    while rest:
        arg = rest.pop(0)
        flag, equals, value = arg.partition("=")
        name = flag.removeprefix("--")
        is_list = name in _LISTS or (name == "data.label" and is_listed(value or "".join(rest[:1])))
        if not (flag in _CONFIG or (flag != name and is_list)) or not (equals or rest):
            result.append(arg)
            continue
        values = [value if equals else rest.pop(0)]
        if flag in _CONFIG:
            result += [flag, json.dumps(read_config(values[0]), ensure_ascii=False, default=str)]
            continue
        while rest and not rest[0].startswith("-"):
            values.append(rest.pop(0))
        result.append(f"{flag}={_as_list(name, values)}")
    result = _without_lost_columns(result)
    return _with_implied(result) if args[0] in ("fit", "audit") else result


def _with_implied(args: list[str]) -> list[str]:
    given = {}
    for arg, following in zip(args, [*args[1:], ""], strict=True):
        flag, equals, value = arg.partition("=")
        if flag.startswith("--"):
            given[flag[2:]] = value if equals else following
    implied = {
        key: v if isinstance(v, str) else json.dumps(v) for key, v in implied_by(given).items()
    }
    return [*args, *(f"--{key}={value}" for key, value in implied.items())]


def _without_lost_columns(args: list[str]) -> list[str]:
    """The parser keeps an option's last value, so lists of columns are joined here."""
    result: list[str] = []
    given: dict[str, str] = {}
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        flag, equals, value = arg.partition("=")
        name, value = flag[2:] if flag.startswith("--") else "", value if equals else following
        before = given.get(name, "null")
        if name in TEXT_LISTS and equals and before[0] == value[0] == "[":
            value = json.dumps(json.loads(before) + json.loads(value), ensure_ascii=False)
            arg = f"{flag}={value}"
        require(name not in _COLUMNS or "null" in (before, value) or before == value, twice(flag))
        given[name] = value
        result.append(arg)
    return result


def _as_list(name: str, values: list[str]) -> str:
    first = values[0].strip()
    if first == "null" or first.startswith("${"):
        return first
    listed = " ".join(values) if first.startswith("[") else f"[{', '.join(values)}]"
    if name not in (*TEXT_LISTS, "posterior.parameters", "data.label"):
        return listed
    items = [item.strip() for value in values for item in value.split(",")]
    return json.dumps(names_in(listed) if first.startswith("[") else items, ensure_ascii=False)
