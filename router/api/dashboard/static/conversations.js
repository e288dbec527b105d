// Do the live conversations fit in the caches? If not, who waits and why.

import { meter } from "./charts.js";
import { el } from "./dom.js";
import { compact, percent, span, tally, whole } from "./format.js";
import { badge, empty, heading, note, table } from "./parts.js";

const NUMBERS = ["Resident", "Waiting", "Working set", "Waiting tokens", "Longest wait"];

export function conversationsPanel({ traffic }) {
  const models = traffic.conversations.filter((each) => each.resident || each.waiting);
  if (!models.length) return empty("No long conversation is under way.");
  const headings = [
    heading("Model"),
    heading("State"),
    heading("Cache needed"),
    ...NUMBERS.map((title) => heading(title, true)),
  ];
  return [table("Conversations", headings, models.map(row)), models.filter(({ waiting }) => waiting).map(why)];
}

function row(each) {
  const { working_set_tokens: used, waiting_tokens: wanted, capacity_tokens: capacity } = each;
  const need = (used + wanted) / capacity;
  return el(
    "tr",
    el("td", each.model),
    el("td", each.waiting ? badge("warn", "taking turns") : badge("good", "all fit")),
    el("td", percent(need), meter(["gain", Math.min(need, 1)], ["hit", used / capacity / Math.max(need, 1)])),
    el("td.num", whole(each.resident)),
    el("td.num", whole(each.waiting)),
    el("td.num", `${compact(used)} of ${compact(capacity)}`),
    el("td.num", compact(wanted)),
    el("td.num", each.waiting ? span(each.longest_wait_seconds) : "–"),
  );
}

function why({ model, waiting_here: here, expected_wait_seconds: wait }) {
  const reasons = tally({ "found no room": here.no_room, "had used up their slice": here.slice_over });
  return note(
    `The conversations on ${model} outgrow the caches, so they take turns, and each waits up to ${span(wait)}. `,
    reasons && `Of those that wait on this replica, ${reasons}. `,
    "More workers or a host cache tier would shorten the waits.",
  );
}
