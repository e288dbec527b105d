"""What became of a change to the TLS certificate's files. The values are metric labels."""

from enum import StrEnum, auto


class CertificateReload(StrEnum):
    LOADED = auto()
    REFUSED = auto()
    """The old certificate stays in use."""
