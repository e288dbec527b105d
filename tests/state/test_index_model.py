"""Holds the index to a naive model, which keeps whole token sequences and scans them."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvrouter.events.types import Tier
from kvrouter.state.index.keys import stride_of
from tests.support.publisher import CLEARED, removed, stored
from tests.support.ranks import StoredCopy, feed, held, new_rank

MEDIA = {Tier.DEVICE: "GPU", Tier.HOST: "CPU", Tier.STORAGE: "STORAGE"}
NAMESPACES = [(None, None), ("sql", None), (None, "tenant")]


class IndexAgainstModel(RuleBasedStateMachine):
    @initialize(shape=st.sampled_from([("vllm", 2), ("vllm", 4), ("sglang", 4), ("sglang", 1)]))
    def start(self, shape):
        self.engine, self.block_size = shape
        self.rank = new_rank(self.engine, block_size=self.block_size)
        self.hashes = {}  # (namespace, every token up to a block's end) -> the engine's hash
        self.copies = Counter()  # (tier, that same identity) -> copies
        self.placed = set()  # Those (tier, identity) whose chain to the root was known
        self.prompts = set()
        self.take_a_checkpoint()

    def is_placed(self, block):
        return any((tier, block) in self.placed for tier in Tier)

    @rule(
        namespace=st.sampled_from(NAMESPACES),
        path=st.lists(st.integers(0, 1), min_size=1, max_size=5),
        skip=st.just(0) | st.floats(0, 0.99),
        tier=st.sampled_from([Tier.DEVICE, Tier.DEVICE, Tier.HOST, Tier.STORAGE]),
        with_tokens=st.booleans(),
    )
    def store(self, namespace, path, skip, tier, with_tokens):
        # At page size 1, steps of 7 tokens make events begin and end inside a stride.
        size = self.block_size
        tokens = tuple(token for token in path for _ in range(7 if size == 1 else size))
        self.prompts.add((namespace, tokens))
        blocks = [(namespace, tokens[:end]) for end in range(size, len(tokens) + 1, size)]
        hashes = [self.hashes.setdefault(block, 2**63 + len(self.hashes)) for block in blocks]
        first = int(skip * len(blocks))
        with_tokens = with_tokens or tier is Tier.DEVICE
        event = stored(
            hashes[first:],
            tokens[first * size :] if with_tokens else [],
            hashes[first - 1] if first and with_tokens else None,
            size,
            medium=MEDIA[tier],
            lora_name=namespace[0],
            cache_salt=namespace[1],
        )
        feed(self.rank, event)

        chained = with_tokens and (first == 0 or self.is_placed(blocks[first - 1]))
        leading = tier is not Tier.DEVICE
        for block in blocks[first:]:
            # An offloaded block that we already know places itself, and with tokens those after it.
            leading = leading and (self.is_placed(block) or not with_tokens)
            known = leading and self.is_placed(block)
            chained = chained or (known and with_tokens)
            self.copies[tier, block] = self.copies[tier, block] + 1 if self.engine == "vllm" else 1
            if chained or known:
                self.placed.add((tier, block))
            if tier is Tier.DEVICE and (tier, block) in self.placed:
                self.placed |= {(each, block) for each in Tier} & self.copies.keys()

    @precondition(lambda self: self.hashes)
    @rule(data=st.data(), tier=st.sampled_from([Tier.DEVICE, *Tier]))
    def remove(self, data, tier):
        blocks = data.draw(st.lists(st.sampled_from(list(self.hashes)), min_size=1, max_size=4))
        feed(self.rank, removed(*(self.hashes[block] for block in blocks), medium=MEDIA[tier]))
        for block in blocks:
            self.copies[tier, block] -= 1
            self.copies = +self.copies
        self.placed &= self.copies.keys()

    @precondition(lambda self: len(self.copies) > 8)
    @rule(is_gap=st.booleans())
    def clear_or_lose_batches(self, is_gap):
        if is_gap:
            list(self.rank.reset(new_incarnation=False))
            self.take_a_checkpoint()
        else:
            feed(self.rank, CLEARED)
        keeps_lower_tiers = self.engine == "vllm" and not is_gap
        kept = {
            key: count
            for key, count in self.copies.items()
            if keeps_lower_tiers and key[0] is not Tier.DEVICE
        }
        self.copies = Counter(kept)
        self.placed &= self.copies.keys()

    @rule()
    def take_a_checkpoint(self):
        self.stored = StoredCopy(self.rank)

    @rule()
    def restore_from_the_checkpoint_and_the_changes_since(self):
        self.rank = self.stored.restore()
        self.take_a_checkpoint()

    def expected(self, namespace, tokens):
        stride, by_tier = stride_of(self.block_size), Counter()
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            best = next((tier for tier in Tier if (tier, (namespace, tokens[:end])) in self.placed), None)
            if best is None:
                break
            by_tier[best] += stride if end % stride == 0 else 0
        return tuple(by_tier[tier] for tier in Tier)

    @invariant()
    def every_prompt_matches_as_in_the_model(self):
        for tokens in {tokens for _, tokens in self.prompts}:
            for namespace in NAMESPACES:
                found = held(self.rank, tokens, adapter=namespace[0], salt=namespace[1])
                assert found == self.expected(namespace, tokens)

    @invariant()
    def counts_agree_and_no_node_leaks(self):
        for tier in Tier:
            assert self.rank.index.cached_blocks(tier) == sum(each is tier for each, _ in self.copies)
        needed = {
            (namespace, tokens[:end])
            for _, (namespace, tokens) in self.placed
            for end in range(self.block_size, len(tokens) + 1, self.block_size)
        }
        assert len(self.rank.index.tree) == len(needed)


TestIndexAgainstModel = IndexAgainstModel.TestCase
TestIndexAgainstModel.settings = settings(
    max_examples=200, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
