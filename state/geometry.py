"""Which of a rank's events form its prefix chain, and how many tokens a block holds."""

from events.types import BlockStored, Tier

DEFAULT_BLOCK_SIZE = 16


class Geometry:
    def __init__(self, reported_block_size: int | None) -> None:
        self.block_size = reported_block_size or DEFAULT_BLOCK_SIZE
        self.confirmed = False
        """Whether the size comes from device events, which outrank what the engine reports over HTTP."""
        self.group: int | None = None
        self._reported = reported_block_size is not None

    def follows(self, group: int | None) -> bool:
        """Cache groups repeat the same hashes, so only the first dense one is indexed."""
        return group is None or group == self.group

    def learn(self, event: BlockStored) -> str | None:
        """Take what a store shows, which may change `block_size`. Returns a reason to skip it, if any."""
        on_device = event.tier is Tier.DEVICE
        if event.tokens and self.group is None:
            self.group = event.group
        if not self.follows(event.group):
            return "other_group"
        if on_device:
            if self.confirmed and len(event.hashes) == 1 and event.block_size < self.block_size:
                return "partial_block"
            self.block_size, self.confirmed = event.block_size, True
        elif event.tokens and not (self.confirmed or self._reported):
            self.block_size, self._reported = event.block_size, True
        elif event.tokens and not self._can_split(event):
            return "unaligned_chunk"
        return None

    def _can_split(self, chunks: BlockStored) -> bool:
        whole, rest = divmod(chunks.block_size, self.block_size)
        # Only a prompt's last chunk may be ragged; its whole blocks still count.
        return whole > 0 and (rest == 0 or len(chunks.hashes) == 1)
