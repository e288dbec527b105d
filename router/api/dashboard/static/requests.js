// This replica's latest requests. An id leads to the request's story.

import { el } from "./dom.js";
import { clock, duration, percent, UNKNOWN, whole } from "./format.js";
import { action, clipped, disclosure, empty, heading, note, table } from "./parts.js";
import { outcomeBadge, rankName } from "./story.js";

const FIRST_ROWS = 8;
const ALL = "all requests";

export function requestsPanel({ requests: { requests }, fleet, choices }) {
  if (!requests.length) return empty("There are none so far.");
  const headings = [
    ["Request", "Time", "Outcome", "Workers"].map((title) => heading(title)),
    ["Prompt", "Cached", "Queued", "First token", "Total"].map((title) => heading(title, true)),
  ];
  const showsAll = choices.opened.has(ALL);
  const rows = (showsAll ? requests : requests.slice(0, FIRST_ROWS)).map((each) => row(each, fleet));
  const toggle = showsAll ? `Show the latest ${FIRST_ROWS}` : `Show all ${requests.length}`;
  return [
    table("Request table", headings, rows),
    requests.length > FIRST_ROWS && note(disclosure(ALL, toggle, choices)),
  ];
}

function row(request, fleet) {
  const { id, timings, attempts, cached_tokens: cached } = request;
  const last = attempts.at(-1);
  const prompt = request.prompt_tokens ?? last?.prompt_tokens;
  const about = [fleet?.has_tenants && request.tenant, request.model, request.route].filter(Boolean);
  const workers = last ? [last.prefill, last.decode].filter(Boolean).map(rankName).join(" → ") : UNKNOWN;
  return el(
    "tr.request",
    el("th", { scope: "row" }, action("find", id, clipped("div.id", id)), clipped("div.terms", about.join(" · "))),
    el("td.muted", clock(request.time)),
    el("td", outcomeBadge(request)),
    el("td", clipped("div", workers), last?.number > 1 && el("div.terms", `attempt ${last.number}`)),
    el("td.num", whole(prompt)),
    el("td.num", percent(cached === null ? NaN : cached / prompt)),
    [timings.queue_seconds, timings.first_token_seconds, timings.total_seconds].map((seconds) =>
      el("td.num", duration(seconds)),
    ),
  );
}
