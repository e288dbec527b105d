"""The `aliases` mapping of the config file: `{name: model}`, or `{name: {model: weight}}`."""

from kvrouter.router.config import values
from kvrouter.router.config.values import ConfigError
from kvrouter.router.config.yaml_file import RawValue, errors_located_at, single_text

AliasTable = dict[str, dict[str, float]]
"""For each alias, the weight of each of its models."""
_MAX_MODELS = 16


def parse_aliases(raw: RawValue) -> AliasTable:
    if not isinstance(raw.value, dict):
        raise ConfigError(f"{raw.where}: aliases takes 'name: model' lines, without dashes; none is '{{}}'")
    table = {}
    for name, each in raw.value.items():
        with errors_located_at(each, f"aliases: {name}"):
            table[name] = _weights(name, each)
            # An alias may have the name of one of its own models, so that clients need not change.
            if other := next((model for model in table[name] if model != name and model in raw.value), None):
                raise ValueError(f"'{other}' is an alias itself; name its models here")
    return table


def _weights(name: str, raw: RawValue) -> dict[str, float]:
    if isinstance(raw.value, list):
        raise ValueError("give a model, or 'model: weight' lines without dashes")
    if isinstance(raw.value, str):
        weights = {raw.value.strip(): 1.0}
    else:
        weights = {model: values.weight(single_text(each, "a weight")) for model, each in raw.value.items()}
    if not (name and weights and all(weights)):
        raise ValueError("an alias needs a name and a model")
    if not any(weights.values()):
        raise ValueError("some model needs a weight above 0")
    if len(weights) > _MAX_MODELS:
        raise ValueError(f"an alias may have {_MAX_MODELS} models")
    return weights
