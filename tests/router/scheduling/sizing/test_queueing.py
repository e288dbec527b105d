from kvrouter.router.scheduling.sizing.costs import Costs
from kvrouter.router.scheduling.sizing.demand import Demand, Prompts, Replies
from kvrouter.router.scheduling.sizing.queueing import Cache, QueueingModel, Targets


def test_the_same_stalls_make_more_replies_late_if_caches_draw_the_prompts():
    demand = Demand()
    demand.rate, demand.replies, demand.reply_tokens, demand.context = 2, [Replies(1, 100)], 100, 1000
    # With no cost for attention, a cached prefix leaves the prefill's time as it is.
    costs = Costs(*[0.0] * 9)._replace(prefill_token=1e-4, decode_fixed=0.01, decode_request=1e-4)
    model = QueueingModel(demand, costs, Targets(5, 0.03))
    new, half_cached, mostly_cached = (
        model.gaps(4, Cache(), [Prompts(2, cached, 8000)]).late_share for cached in (0, 8000, 72_000)
    )
    assert 0 < 1.5 * new < half_cached < mostly_cached < 1
