"""A timing profile, by its name or from a user's JSON file."""

from pathlib import Path

from kvrouter.simulator.profiles import PROFILES, TimingProfile
from kvrouter.simulator.workloads.parameters import Rule
from kvrouter.simulator.workloads.text_file import is_path, read_json
from kvrouter.simulator.workloads.values import coerced, inside, known_name, members

_UNIT_SECONDS = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_STEP = Rule(float, "", least=0.01, most=60_000)
_TERM = Rule(float, "", most=1e6)
_TIMES = {
    "prefill_step_ms": _STEP,
    "prefill_token_us": _TERM,
    "attention_pair_ns": _TERM,
    "decode_step_ms": _STEP,
    "decode_request_us": _TERM,
    "context_token_ns": _TERM,
    "transfer_ms": _TERM,
    "transfer_token_us": _TERM,
}
_RULES = _TIMES | {"prefill_variation": Rule(float, "", most=0.9)}


def read_profile(source: str) -> TimingProfile:
    if source in PROFILES or not is_path(source):
        return PROFILES[known_name(source, PROFILES, "profile")]
    return profile_of(read_json(Path(source)), source)


def profile_of(document: object, source: str) -> TimingProfile:
    terms = {}
    with inside(source):
        found = members(document, [*_RULES, "description"], required=_TIMES)
        for key in filter(found.__contains__, _RULES):
            value = _RULES[key].checked(key, coerced(found[key], _RULES[key]))
            term, _, unit = key.rpartition("_")
            terms[f"{term}_s" if key in _TIMES else key] = value * _UNIT_SECONDS.get(unit, 1)
    return TimingProfile(source, **terms)
