"""The figures of a closed loop. They are taken over a span of time, since the server sets the pace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kvrouter.simulator.loadgen.outcome import Outcome


@dataclass(frozen=True, slots=True)
class AgentSummary:
    agents: int
    warm_up_s: float
    turns_per_s: float
    output_tokens_per_s: float
    hit_rate: float | None
    mean_turn_s: float | None
    """The time spent in turns, per completed turn. Unfinished ones add theirs, so starving an agent shows."""
    worst_wait_s: float
    """For a first token. A turn that still waits when the span ends counts with its wait so far."""
    least_served: float | None
    """The turns of the agent that got the fewest, over the mean. Conversations differ, so it is never 1."""
    failed: int
    chat_in_target: float | None
    """The share of the chat beside the agents that met the TTFT target."""


def summarize_agents(
    outcomes: Sequence[Outcome], ttft_target_s: float, warm_up_share: float, end_s: float | None = None
) -> AgentSummary | None:
    """Counts the turns that end between the warm-up and `end_s`, by default the last sending.

    The replies after that are left out, because the fleet is emptying.
    """
    turns = [each for each in outcomes if each.agent is not None]
    if not turns:
        return None
    began_s = min(each.sent_s for each in turns)
    end_s = end_s or max(each.sent_s for each in turns)
    start_s = began_s + warm_up_share * (end_s - began_s)
    if end_s <= start_s:
        return None
    late = [each for each in turns if (each.end_s or end_s) >= start_s]
    done = [each for each in late if each.completed and (each.end_s or 0) <= end_s]
    counted = [each for each in done if each.cached_tokens is not None]
    cached, prompts = (
        sum(each.cached_tokens or 0 for each in counted),
        sum(each.prompt_tokens for each in counted),
    )
    agents, served = {each.agent for each in turns}, Counter(each.agent for each in done)
    waits = [min(each.first_token_s or each.end_s or end_s, end_s) - each.sent_s for each in late]
    in_turns_s = sum(min(each.end_s or end_s, end_s) - max(each.sent_s, start_s) for each in late)
    chat = [each for each in outcomes if each.agent is None and start_s <= each.sent_s <= end_s]
    in_target = [each.completed and (each.ttft_s or 0) <= ttft_target_s for each in chat]
    return AgentSummary(
        agents=len(agents),
        warm_up_s=start_s - began_s,
        turns_per_s=len(done) / (end_s - start_s),
        output_tokens_per_s=sum(each.output_tokens for each in done) / (end_s - start_s),
        hit_rate=cached / prompts if prompts else None,
        mean_turn_s=in_turns_s / len(done) if done else None,
        worst_wait_s=max(waits, default=0.0),
        least_served=min(served[agent] for agent in agents) * len(agents) / len(done) if done else None,
        failed=sum(not each.completed for each in late),
        chat_in_target=fmean(in_target) if chat else None,
    )
