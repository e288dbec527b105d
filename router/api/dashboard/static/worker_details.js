// One worker's facts, warnings and ranks.

import { el } from "./dom.js";
import { drainControl } from "./drain.js";
import { tally, whole } from "./format.js";
import { badge, facts, heading, prose, table } from "./parts.js";

const FIGURES = {
  "Block size": "block_size",
  Capacity: "capacity_blocks",
  Active: "active_blocks",
  Waiting: "waiting_blocks",
  Cached: "cached_blocks",
  "In flight": "inflight_requests",
  "Tokens to prefill": "pending_prefill_tokens",
  Routed: "routed_requests",
};

export function workerDetails(worker, drainNote) {
  const about = {
    URL: worker.url,
    Engine: [worker.engine, worker.version].filter(Boolean).join(" "),
    Connector: worker.connector,
    Models: worker.models.join(", "),
    "Defined in": worker.defined_in,
  };
  const figures = Object.keys(FIGURES).map((title) => heading(title, true));
  const headings = [heading("Rank"), figures, heading("Events"), heading("Gaps, resets and skips")];
  return [
    facts(about),
    drainControl(worker, drainNote),
    worker.warnings.map((warning) => el("p.warning", prose(warning))),
    worker.ranks.length > 0 && table(`Ranks of ${worker.id}`, headings, worker.ranks.map(rankRow)),
  ];
}

function rankRow(rank) {
  const { events } = rank;
  const mishaps =
    events &&
    ["gaps", "resets", "skipped"].map((kind) => tally(events[kind]) && `${kind}: ${tally(events[kind])}`);
  return el(
    "tr",
    el("th", { scope: "row" }, `Rank ${rank.rank}`),
    Object.values(FIGURES).map((field) => el("td.num", whole(rank[field]))),
    el(
      "td",
      events
        ? [events.connected ? badge("good", "linked") : badge("warn", "no link"), ` ${events.endpoint}`]
        : "none",
    ),
    el("td", mishaps?.filter(Boolean).join("; ") || "none"),
  );
}
