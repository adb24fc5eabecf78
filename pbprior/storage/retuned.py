"""A run of an earlier format resumes with the values that its preset had then."""

from collections.abc import Mapping
from typing import Any

from pbprior.certificate.issuing import TUNED_INSIDE
from pbprior.config import Config
from pbprior.presets import EARLIER_DEFAULTS, read_config

_RETUNED = ("table", "paper", "fine-tune")
_RETUNED_DEFAULTS = (
    ("sgd", "learning_rate"),
    ("posterior", "steps"),
    ("monte_carlo", "relative_slack"),
)
_SECTIONS = ("sgd", "prior", "posterior", "monte_carlo")


def restore_preset(config: Config, stored: Mapping[str, Any]) -> None:
    """In place, for each value that is one of those presets'. A stored file imports no code."""
    settings, defaults = config.settings, Config.of({}).as_dict()
    if "tuning" in stored and (not settings.tuning or TUNED_INSIDE.fullmatch(settings.tuning)):
        settings.tuning = stored["tuning"]
    for name, key in _RETUNED_DEFAULTS if settings.tuning == EARLIER_DEFAULTS else ():
        if (values := vars(getattr(settings, name)))[key] == defaults[name][key]:
            values[key] = stored.get(name, {}).get(key, values[key])
    if "risk" in stored:
        return
    then = stored["network"]
    is_tabular = config.network["class_path"].endswith("networks.Tabular")
    if is_tabular and then.get("class_path") == "pbprior.networks.FullyConnected":
        config.network = then
    if config.settings.prior.kind == "fine-tuned" and stored["prior"]["kind"] == "continued":
        config.settings.prior.kind = "continued"
    for preset in map(read_config, _RETUNED):
        for name in (*_SECTIONS, "trainer"):
            values = config.trainer if name == "trainer" else vars(getattr(config.settings, name))
            earlier = defaults[name] | stored.get(name, {})
            for key, value in preset.get(name, {}).items():
                if values[key] == value and not isinstance(value, str | dict):
                    values[key] = earlier[key]
