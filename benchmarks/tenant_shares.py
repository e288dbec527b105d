"""How tenants share a fleet under a flood, in virtual time: python -m benchmarks.tenant_shares"""

import argparse
from dataclasses import replace
from itertools import product

from kvrouter.router.virtual.fleet import VirtualFleet
from kvrouter.simulator.profiles import DEFAULT_PROFILE, PROFILES
from kvrouter.simulator.workloads.agents import AgentWorkload
from tests.support.tenant_runs import Team, Uniform, at_rate, p90_ttft_s, run_teams, served_after

_FLEETS = {"unsplit": VirtualFleet(unsplit=2), "split": VirtualFleet(prefill=2, decode=1)}
_FLOODS = {
    "long prompts": Uniform(prompt_tokens=12_000, output_tokens=50),
    "long replies": Uniform(prompt_tokens=200, output_tokens=1000),
    "small": Uniform(prompt_tokens=1000, output_tokens=100),
}
_LIGHT = Uniform(prompt_tokens=1000, output_tokens=100, request_rate=0.5)
_OVERLOAD = 5
_ROW = "{:10.2f}{:10.2f}{:9.2f}{:11.1f}{:11.2f}{:9.2f}"


def per_second(outcomes, duration_s):
    return len(served_after(outcomes, duration_s / 3)) / (duration_s * 2 / 3)


def flood_row(fleet, flood, duration_s, seed):
    saturating = Team(at_rate(flood, 1000), most_open=1024)
    [plain], [fair] = (run_teams(fleet, [saturating], duration_s, seed, each) for each in (False, True))
    capacity = per_second(plain, duration_s)
    kept = gpu_s(fair, fleet, duration_s) / gpu_s(plain, fleet, duration_s)
    heavy, light = Team(at_rate(flood, _OVERLOAD * capacity)), Team(_LIGHT)
    ttfts = [
        p90_ttft_s(run_teams(fleet, teams, duration_s, seed, is_fair)[0], duration_s)
        for teams, is_fair in (([light], True), ([light, heavy], False), ([light, heavy], True))
    ]
    half = at_rate(flood, _OVERLOAD * capacity / 2)
    # With prompts and replies of half the length, a request should count for about half.
    halved = replace(half, prompt_tokens=half.prompt_tokens // 2, output_tokens=half.output_tokens // 2)
    big, small = run_teams(fleet, [Team(half, share=3), Team(halved)], duration_s, seed)
    ratio = gpu_s(big, fleet, duration_s) / gpu_s(small, fleet, duration_s)
    return _ROW.format(capacity, kept, *ttfts, ratio)


def gpu_s(outcomes, fleet, duration_s):
    """By the engines' true profile, with a decode step's fixed time spread over a batch of 128."""
    step_s = fleet.profile.batch_seconds
    return sum(
        each.prefill_s
        + each.output_tokens * step_s(128, 128 * (each.prompt_tokens + each.output_tokens / 2)) / 128
        for each in served_after(outcomes, duration_s / 3)
    )


def agent_row(fleet, seed):
    """Conversations that outgrow the caches, so that they wait for room and not for a rank."""
    duration_s, fleet = 3000, replace(fleet, unsplit=2 * fleet.unsplit, decode=2 * fleet.decode)
    few, many = Team(AgentWorkload(agents=4)), Team(AgentWorkload(agents=40))
    ttfts = [
        p90_ttft_s(run_teams(fleet, teams, duration_s, seed, is_fair)[0], duration_s)
        for teams, is_fair in (([few], True), ([few, many, many], False), ([few, many, many], True))
    ]
    plain, fair = (
        run_teams(fleet, [replace(many, share=3), many], duration_s, seed, each) for each in (0, 1)
    )
    capacity, shared = (per_second([*first, *second], duration_s) for first, second in (plain, fair))
    # In turns, because computing a context again after a wait is not counted against a share.
    ratio = per_second(fair[0], duration_s) / per_second(fair[1], duration_s)
    return _ROW.format(capacity, shared / capacity, *ttfts, ratio)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", nargs="+", choices=PROFILES, default=[DEFAULT_PROFILE.name])
    parser.add_argument("--fleets", nargs="+", choices=_FLEETS, default=[*_FLEETS])
    parser.add_argument("--floods", nargs="+", choices=[*_FLOODS, "agents"], default=[*_FLOODS, "agents"])
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--duration", type=float, default=240.0)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(f"{'Simulated':54}The light tenant's p90 TTFT, s\n{'':34}Requests/s      Kept", end="")
    print("    Alone  No shares     Shares   3 to 1")
    for profile, shape, flood in product(options.profiles, options.fleets, options.floods):
        fleet = replace(_FLEETS[shape], profile=PROFILES[profile], replicas=options.replicas)
        if flood == "agents":
            row = agent_row(fleet, options.seed)
        else:
            row = flood_row(fleet, _FLOODS[flood], options.duration, options.seed)
        print(f"{profile:11}{shape:9}{flood:14}{row}", flush=True)


if __name__ == "__main__":
    main()
