// The percentiles of each latency and phase.

import { el } from "./dom.js";
import { duration } from "./format.js";
import { meanOf, quantile } from "./numbers.js";
import { heading, note, table } from "./parts.js";

const MEASURES = {
  time_to_first_token: "First token",
  inter_token_latency: "Between tokens",
  time_per_output_token: "Per output token",
  e2e_request_latency: "End to end",
  request_queue_time: "Queue phase",
  request_prefill_time: "Prefill phase",
  request_handoff_time: "Hand-off phase",
  request_decode_time: "Decode phase",
};
const SHARES = [0.5, 0.9, 0.99];

export function percentile({ bounds, latency }, name, share) {
  const seconds = quantile(bounds, latency[name].counts, share);
  return seconds === Infinity ? `> ${duration(bounds.at(-1))}` : duration(seconds);
}

export function latencyPanel({ period }) {
  const headings = [
    heading("Measure"),
    heading("Mean", true),
    SHARES.map((share) => heading(`p${share * 100}`, true)),
  ];
  const rows = Object.entries(MEASURES).map(([name, title]) =>
    el(
      "tr",
      el("th", { scope: "row" }, title),
      el("td.num", duration(meanOf(period.latency[name]))),
      SHARES.map((share) => el("td.num", percentile(period, name, share))),
    ),
  );
  const target = `First-token target: ${duration(period.ttftTarget)}.`;
  return [table("Latency table", headings, rows), note(`Measured ${period.label}. ${target}`)];
}
