"""What becomes of a stream that breaks or has to move."""

from enum import StrEnum, auto


class ResumeOutcome(StrEnum):
    """The labels of `resumed_streams_total`. With any but the first three, the client gets an error."""

    CONTINUED = auto()
    """Another worker went on from the tokens that were delivered."""
    REGENERATED = auto()
    """Another worker began again, and repeated exactly what was delivered."""
    NOT_MOVED = auto()
    """A stream on a stalled or drained worker could not be resumed elsewhere, so it stayed."""

    SEVERAL_OUTPUTS = auto()
    TOKEN_DATA = auto()
    """The client asked for data about each token, such as log probabilities."""
    GRAMMAR = auto()
    PENALTIES = auto()
    """A sampling rule counts generated tokens, and would not see those before the break."""
    PARSER_STATE = auto()
    TOOL_CALL = auto()
    """The client has part of a call, which a sampled reply would not repeat."""
    TOKENS_UNKNOWN = auto()
    """We cannot tell which tokens the prompt or the delivered text had."""
    UNSUPPORTED = auto()
    """The engine has no way to continue such a request, or the stream has events that we do not know."""
    PROMPT_MISMATCH = auto()
    DIVERGED = auto()
    """What had to be generated again came out differently."""
    TOO_MANY_BREAKS = auto()
    MEMORY = auto()
    NO_WORKER = auto()


class NotResumableError(Exception):
    def __init__(self, outcome: ResumeOutcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome
