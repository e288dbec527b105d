"""Other routers' placement rules at their published defaults, as policies of our scheduler.

They are written from the projects' documentation. Those that follow KV events get our exact index, with its
credit for prompts just sent. None holds requests back. Ties go to the rank used least recently.
"""

from collections import defaultdict

from kvrouter.router.scheduling.policies import least_loaded, round_robin
from kvrouter.state.index.provisional import SentRecord


def _lowest(candidates, cost):
    return min(candidates, key=lambda each: (cost(each), each.rank.last_turn))


def _requests(candidate):
    return candidate.rank.state.load.ledger.requests


def _prefill_tokens(candidate):
    """The tokens queued for prefill on the rank, plus this prompt's uncached tokens."""
    return (
        candidate.rank.state.load.backlog.pending_tokens + candidate.prompt.length - candidate.cached_tokens
    )


class Rival:
    def choose_decode(self, candidates, context):
        return _lowest(candidates, _requests)


class SGLang(Rival):
    """`cache_aware`: the longest match among past requests, unless load is uneven or the match is short."""

    def __init__(self):
        self._sent = defaultdict(SentRecord)

    def choose_prefill(self, candidates, context):
        prompt, size = candidates[0].prompt, candidates[0].rank.state.index.block_size
        keys = prompt.keys(size)
        depths = {each: self._sent[each.rank].depth(keys, len(keys)) for each in candidates}
        loads = [_requests(each) for each in candidates]
        is_uneven = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
        longest = max(depths.values())
        if not is_uneven and longest * size > 0.3 * prompt.length:
            candidates = [each for each in candidates if depths[each] == longest]
        chosen = _lowest(candidates, _requests)
        # Its tree keeps 2**26 characters, at about four to a token.
        self._sent[chosen.rank].add(keys, 2**24 // size)
        return chosen


class LlmD(Rival):
    """The precise-prefix guide: the highest 3 x prefix share + 2 x queue score + 2 x free KV."""

    def choose_prefill(self, candidates, context):
        return self._best(candidates, lambda each: len(each.rank.state.load.backlog.prefills))

    def choose_decode(self, candidates, context):
        return self._best(candidates, _requests)

    def _best(self, candidates, queued):
        shortest, longest = min(map(queued, candidates)), max(map(queued, candidates))

        def score(each):
            state = each.rank.state
            queue = (longest - queued(each)) / (longest - shortest) if longest > shortest else 1
            free = max(0, 1 - state.load.active_blocks * state.index.block_size / state.index.capacity_tokens)
            return 3 * each.cached_tokens / each.prompt.length + 2 * queue + 2 * free

        return _lowest(candidates, lambda each: -score(each))


class Dynamo(Rival):
    """The lowest sum of blocks to prefill and blocks in decoding. Split, each leg has only its own term."""

    def choose_prefill(self, candidates, context):
        return _lowest(
            candidates, lambda each: _prefill_tokens(each) + (self._decoding(each) if each.is_whole else 0)
        )

    def choose_decode(self, candidates, context):
        return _lowest(candidates, self._decoding)

    def _decoding(self, candidate):
        state, prompt = candidate.rank.state, candidate.prompt
        return (
            state.load.active_blocks * state.index.block_size
            + prompt.length
            - state.load.tokens_in_use(prompt)
        )


class LMetric(Rival):
    """arXiv 2603.15202: the lowest product of prefill tokens and batch size."""

    def choose_prefill(self, candidates, context):
        return _lowest(candidates, lambda each: _prefill_tokens(each) * (_requests(each) + 1))


class MinTtft(Rival):
    """Mooncake's Conductor, without its copying of hot blocks: the lowest predicted wait plus prefill."""

    def choose_prefill(self, candidates, context):
        return _lowest(
            candidates, lambda each: each.rank.state.load.backlog.wait(context.now) + context.prefill_s(each)
        )


RIVALS = {
    "Round robin": lambda: round_robin,
    "Least loaded": lambda: least_loaded,
    "SGLang": SGLang,
    "llm-d": LlmD,
    "Dynamo": Dynamo,
    "LMetric": LMetric,
    "Min TTFT": MinTtft,
}
