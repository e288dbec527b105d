// The headline figures of the period, each with its trend.

import { sparkline } from "./charts.js";
import { el } from "./dom.js";
import { compact, counted, percent, rounded, whole } from "./format.js";
import { percentile } from "./latency.js";
import { quantile, sum } from "./numbers.js";

const rate = ({ requests, seconds }) => requests / seconds;
const hitRate = ({ tokens }) => tokens.cached / tokens.prompt;

export function tilesPanel({ period }) {
  const { trend, tokens } = period;
  const openTrend = trend.map(({ open }) => open);
  const mistakes = sum(Object.values(period.clientErrors));
  const errors = [`${whole(period.failed)} failed`, ...(mistakes ? [counted(mistakes, "client error")] : [])];
  return [
    tile("Requests a second", rounded(rate(period)), errors.join(", "), trend.map(rate)),
    tile("Hit rate", percent(hitRate(period)), `of ${compact(tokens.prompt)} tokens`, trend.map(hitRate), 1),
    latencyTile("First token, p50", "time_to_first_token", period),
    latencyTile("Between tokens, p50", "inter_token_latency", period),
    tile("Open requests", whole(period.open), `${whole(period.held)} held`, openTrend),
  ];
}

function latencyTile(title, name, period) {
  const medians = period.trend.map((step) => quantile(period.bounds, step.latency[name].counts, 0.5));
  const tail = sum(period.latency[name].counts) ? `p99 ${percentile(period, name, 0.99)}` : "no streams";
  return tile(title, percentile(period, name, 0.5), tail, medians);
}

const tile = (title, value, detail, trend, top) =>
  el(
    "div.card.tile",
    el("h2", title),
    el("p", el("b", value), " ", el("span.muted", detail)),
    sparkline(trend, top),
  );
