// The latest placements, with the terms of each chosen rank's cost.

import { el } from "./dom.js";
import { clock, duration, percent, rounded, whole } from "./format.js";
import { disclosure, empty, heading, note, table } from "./parts.js";

const FIRST_ROWS = 8;
const ALL = "all decisions";

export function decisionsPanel({ decisions: { decisions }, fleet, choices }) {
  if (!decisions.length) return empty("No request has been routed yet.");
  const headings = [
    ["Time", "Request"].map((title) => heading(title)),
    ["Prompt", "Predicted hit", "Queued"].map((title) => heading(title, true)),
    ["Prefill and its cost", "Decode and its cost"].map((title) => heading(title)),
  ];
  const showsAll = choices.opened.has(ALL);
  // Only this policy's costs have units.
  const format = fleet?.policy === "kv_aware" ? duration : rounded;
  const rows = (showsAll ? decisions : decisions.slice(0, FIRST_ROWS)).map((decision) =>
    row(decision, format),
  );
  return [
    table("Decision table", headings, rows),
    decisions.length > FIRST_ROWS &&
      note(
        disclosure(ALL, showsAll ? `Show the latest ${FIRST_ROWS}` : `Show all ${decisions.length}`, choices),
      ),
  ];
}

function row(decision, format) {
  const { prefill, decode, prompt_tokens: prompt, attempt } = decision;
  const about = [decision.model, decision.route, attempt > 1 && `attempt ${attempt}`]
    .filter(Boolean)
    .join(" · ");
  return el(
    "tr.decision",
    el("td.muted", clock(decision.time)),
    el("th", { scope: "row" }, clipped("div.id", decision.request_id), clipped("div.terms", about)),
    el("td.num", whole(prompt)),
    el("td.num", whole(prefill.cached_tokens), el("div.terms", percent(prefill.cached_tokens / prompt))),
    el("td.num", duration(decision.queue_seconds)),
    el("td", choice(prefill, format)),
    el("td", decode ? choice(decode, format) : el("span.muted", "the same rank")),
  );
}

const clipped = (selector, text) => el(`${selector}.clipped`, { title: text }, text);

function choice({ id, rank, cost, terms }, format) {
  const isPriced = Object.keys(terms).length > 0; // A rank without a rival is not.
  const largestFirst = Object.entries(terms).sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));
  return [
    el(
      "div",
      el("b", id),
      rank > 0 && ` rank ${rank}`,
      isPriced && el("span.muted", ` · ${format(cost)}`),
    ),
    el(
      "div.terms",
      largestFirst.map(([name, value]) => [el("span.term", `${name} ${format(value)}`), " "]),
    ),
  ];
}
