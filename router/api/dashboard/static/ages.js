// The ages at which blocks are hit and evicted, tier by tier.

import { mirroredBars } from "./charts.js";
import { el } from "./dom.js";
import { compact, percent, span, whole } from "./format.js";
import { sum } from "./numbers.js";
import { badge, disclosure, heading, note, prose, table } from "./parts.js";
import { verdictOf } from "./verdicts.js";

const LEAST_LABELLED = 0.02;
const FEWEST_COLUMNS = 8;
const GUIDE =
  "Since the router started. Age is the time since a block's last use. Each side adds up to 100%.";

export const scopeOptions = (cache) => [
  el("option", { value: "" }, "All that prefill"),
  cache?.workers.map(({ id }) => el("option", { value: id }, id)),
];

export function agesPanel({ cache, choices }) {
  const { tiers } = cache.workers.find(({ id }) => id === choices.scope) ?? cache;
  const curves = tiers.flatMap((tier) => [tier.hit_tokens, tier.demoted_tokens, tier.dropped_tokens]);
  const oldest = Math.max(...curves.map((curve) => curve.findLastIndex(Boolean)));
  const frame = {
    bounds: cache.age_bounds_seconds,
    height: tiers.length === 1 ? 170 : 140,
    width: Math.max(FEWEST_COLUMNS, oldest + 2),
  };
  return [tiers.map((tier) => tierPart(tier, frame, choices)), note(GUIDE)];
}

function tierPart(tier, frame, choices) {
  const { tone, short, text } = verdictOf(tier);
  const [hit, demoted, dropped] = [tier.hit_tokens, tier.demoted_tokens, tier.dropped_tokens].map((each) =>
    sum(each),
  );
  const totals = [
    ["key.hit", hit, "tokens hit"],
    ["key.demoted", demoted, "demoted"],
    ["key.dropped", dropped, "dropped"],
    ["missed", tier.missed_after_eviction_tokens, "asked for after eviction"],
  ];
  const undated = tier.undated_hit_tokens + tier.undated_evicted_tokens;
  if (undated) totals.push(["undated", undated, "of unknown age, not drawn"]);
  const id = `ages ${tier.tier}`;
  return el(
    "div.tier",
    el(
      "div.tier-head",
      el("h3", tier.tier),
      badge(tone, short),
      tier.hit_rate !== null && el("span.muted", `${percent(tier.hit_rate)} of prompt tokens hit here`),
      disclosure(id, "Table", choices),
    ),
    choices.opened.has(id) ? ageTable(tier, frame) : ageChart(tier, frame, hit, demoted + dropped),
    el(
      "ul.legend",
      totals.map(([classes, count, name]) => el(`li.${classes}`, el("b", compact(count)), ` ${name}`)),
    ),
    el("p.verdict", prose(text)),
  );
}

const range = (bounds, index) =>
  index < bounds.length
    ? `${span(bounds[index - 1] ?? 0)} to ${span(bounds[index])}`
    : `over ${span(bounds.at(-1))}`;

/** Each side is in shares of its own total, since hits may outnumber evictions a hundredfold. */
function ageChart(tier, { bounds, height, width }, allHit, allEvicted) {
  const label = (share) => (share >= LEAST_LABELLED ? percent(share) : "");
  const ofHits = (tokens) => tokens && tokens / allHit;
  const ofEvictions = (tokens) => tokens && tokens / allEvicted;
  const columns = tier.hit_tokens.slice(0, width).map((hit, index, drawn) => {
    const [demoted, dropped] = [tier.demoted_tokens[index], tier.dropped_tokens[index]];
    const [hits, demotions, drops] = [hit, demoted, dropped].map(whole);
    return {
      above: { bars: [["hit", ofHits(hit)]], label: label(ofHits(hit)) },
      below: {
        bars: [
          ["demoted", ofEvictions(demoted)],
          ["dropped", ofEvictions(dropped)],
        ],
        label: label(ofEvictions(demoted + dropped)),
      },
      edge: index < drawn.length - 1 && span(bounds[index]).replace(/ (.).*/, "$1"),
      tip: `${range(bounds, index)}: ${hits} tokens hit, ${demotions} demoted, ${drops} dropped`,
    };
  });
  const description = `Hits and evictions by age in the ${tier.tier} tier. "Table" gives the figures.`;
  const sides = el("div.sides", { "aria-hidden": "true" }, el("span", "Hits"), el("span", "Evictions"));
  return el("div.age-chart", sides, mirroredBars(description, columns, height));
}

function ageTable(tier, { bounds }) {
  const headings = [
    heading("Age"),
    ["Tokens hit", "Demoted", "Dropped"].map((title) => heading(title, true)),
  ];
  const rows = tier.hit_tokens.map((hit, index) =>
    el(
      "tr",
      el("th", { scope: "row" }, range(bounds, index)),
      [hit, tier.demoted_tokens[index], tier.dropped_tokens[index]].map((tokens) =>
        el("td.num", whole(tokens)),
      ),
    ),
  );
  return table(`Ages in the ${tier.tier} tier`, headings, rows);
}
