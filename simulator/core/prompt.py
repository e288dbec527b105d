"""A tokenized prompt, and everything else that decides which blocks it may share."""

from dataclasses import dataclass

ExtraKeys = list[str | tuple[str, int]]


@dataclass(frozen=True, slots=True)
class Image:
    identifier: str
    start: int
    length: int


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    adapter: str | None = None
    salt: str | None = None
    images: tuple[Image, ...] = ()

    def extra_keys(self, start: int, end: int) -> ExtraKeys:
        """What the block of tokens `start` to `end` hashes besides those tokens, in vLLM's order."""
        keys: ExtraKeys = [self.adapter] if self.adapter else []
        for image in self.images:
            if image.start < end and start < image.start + image.length:
                keys.append((image.identifier, image.start - start))
        if self.salt and start == 0:
            keys.append(self.salt)
        return keys
