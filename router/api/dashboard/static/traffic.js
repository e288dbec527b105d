// Turns the period of /admin/traffic into the figures that the panels use.

import { span } from "./format.js";
import { sum } from "./numbers.js";

const NOT_ERRORS = new Set(["ok", "client_left"]);

export function periodOf(traffic) {
  const { period } = traffic;
  const roughly = 10 * Math.ceil(period.seconds / 10); // It begins at a sample, so its length wavers.
  return {
    ...figures(period),
    label: period.is_since_start
      ? `since the router started ${span(period.seconds)} ago`
      : `in the last ${roughly === 60 ? "minute" : span(roughly)}`,
    open: traffic.open_requests,
    held: traffic.held_requests,
    ttftTarget: traffic.ttft_target_seconds,
    bounds: traffic.latency_bounds_seconds,
    workers: new Map(Object.entries(period.workers).map(([id, hits]) => [id, tokensOf(hits)])),
    trend: period.trend.map(figures),
  };
}

function figures({ seconds, requests, fleet_failures: failures, hits, latency, open_requests: open }) {
  const clientErrors = Object.entries(requests)
    .filter(([outcome]) => !NOT_ERRORS.has(outcome))
    .map(([outcome, count]) => [outcome, count - (failures[outcome] ?? 0)]);
  return {
    seconds,
    requests: sum(Object.values(requests)),
    served: requests.ok ?? 0,
    failed: sum(Object.values(failures)),
    failures,
    clientErrors: Object.fromEntries(clientErrors),
    tokens: tokensOf(hits),
    latency,
    open,
  };
}

const tokensOf = (hits) => ({
  prompt: hits.prompt_tokens,
  cached: hits.cached_tokens,
  predicted: hits.predicted_cached_tokens,
});
