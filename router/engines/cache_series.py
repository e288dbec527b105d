"""The series in which an engine says where its prompt tokens came from. Doctor reads them as evidence."""

from typing import NamedTuple


class Series(NamedTuple):
    name: str
    where: tuple[str, str] | None = None
    """Take only the samples with this label and value."""


class CacheSeries(NamedTuple):
    """Each is None if the engine has no such series."""

    prompt_tokens: Series | None = None
    cached_tokens: Series | None = None
    transferred_tokens: Series | None = None
    """Prompt tokens whose KV came from another worker."""
    computed_tokens: Series | None = None
    prefix_caching_off: Series | None = None
    """It has a sample only if the prefix cache is off."""
