// Is the cache too small? The router judges each tier, and this shows the most pressing verdict.

import { fleetSize } from "./fleet_size.js";
import { percent } from "./format.js";
import { answer, figure } from "./parts.js";
import { mostPressing, verdictOf } from "./verdicts.js";

export function sizeAnswer({ cache, sizing }) {
  const tier = mostPressing(cache.tiers);
  const { tone, headline, code, text, settings } = verdictOf(tier);
  const [finding] = text.split(/(?<=\.) /); // The panel of ages has the rest.
  const needsAction = code === "evicts_before_reuse" || code === "no_events";
  const firstSteps = needsAction ? Object.values(settings).map(([first]) => first) : [];
  const advice = firstSteps.length ? ` First, ${firstSteps.join(", or ")}.` : "";
  const isJudged = code !== "too_little_data" && code !== "no_events";
  const verdict = answer({ tone, headline, text: finding + advice }, isJudged ? hitRates(tier) : []);
  return [...verdict, ...fleetSize(sizing)];
}

function hitRates({ hit_rate: rate, gains }) {
  const larger = ({ capacity_factor: factor, extra_hit_rate: extra }) =>
    figure(`At ${factor}× the size`, percent(rate + extra), ["gain", rate + extra], ["hit", rate]);
  const everyOther = gains.filter((_, index) => index % 2 === 0);
  return [figure("Its hit rate", percent(rate), ["hit", rate]), ...everyOther.map(larger)];
}
