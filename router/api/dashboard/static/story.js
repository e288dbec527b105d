// One request: how it ended, where its time went, and each attempt's choices against their rivals.

import { el } from "./dom.js";
import { clock, duration, rounded, UNKNOWN, whole } from "./format.js";
import { badge, facts, heading, note, table } from "./parts.js";

const PHASES = {
  prepare: "Read and tokenize",
  queue: "Queue",
  prefill: "Prefill",
  handoff: "Hand-off",
  decode: "Decode",
  first_token: "First token",
  total: "Total",
};
const WHY = {
  cheapest: "Lowest cost",
  only_candidate: "The only candidate",
  conversation_home: "Its conversation is kept here",
  bypass: "Serving alone was cheaper than a hand-off",
  spreading: "To copy a popular prefix here",
};
const TERMS = {
  wait: "Prefill work that was already on the rank",
  held_ahead: "Work of earlier requests that were held for the rank",
  replies_ahead: "Running replies that so long a prefill would wait for",
  prefill: "Computing the part of the prompt that the rank had not cached",
  work_price: "What that work would cost other requests on a busy fleet",
  missed_target: "A penalty, since the first token would miss the target",
  prefix_in_flight: "A credit, since the rank was computing this same prefix",
  shared_prefix: "A credit, since other prompts would use the copy of the prefix",
  decoding: "How much it and the running replies would slow each other",
  transfer: "Sending the rank the KV that it lacked",
  kv_full: "A penalty, since the rank's KV memory was full",
  requests: "Requests in flight on the rank",
  turns_ahead: "Ranks whose turn came first",
};
const TONES = { fleet: "bad", client: "warn" };

export const rankName = ({ id, rank }) => (rank ? `${id} rank ${rank}` : id);

export function outcomeBadge({ outcome, blame, status }) {
  const tone = TONES[blame] ?? (outcome === "ok" ? "good" : "idle");
  return badge(tone, blame ? `${status} ${outcome}` : outcome);
}

export function story(request, policy) {
  const { blame, cause, timings, attempts, not_resumed: notResumed } = request;
  const phases = Object.entries(PHASES).map(([name, title]) => [title, duration(timings[`${name}_seconds`])]);
  const format = policy === "kv_aware" ? duration : rounded; // Only this policy's costs have units.
  return el(
    "div.story",
    el(
      "p",
      outcomeBadge(request),
      blame && el("b", blame === "client" ? " A client error: " : " The fleet failed it: "),
      cause,
      notResumed && ` (not resumed: ${notResumed})`,
    ),
    facts({
      Arrived: clock(request.time),
      Tenant: request.tenant,
      Model: request.model,
      Route: request.route,
      ...(request.replica && { Replica: request.replica }),
      "Prompt tokens": whole(request.prompt_tokens),
      Cached: whole(request.cached_tokens),
      Generated: whole(request.completion_tokens),
    }),
    facts(Object.fromEntries(phases)),
    attempts.length ? attempts.map((each) => attemptPart(each, format)) : note("It has reached no worker."),
    legend(attempts),
  );
}

function attemptPart({ number, kind, outcome, seconds, failed_worker: failed, cause, prefill, decode }, format) {
  const ending = [outcome, seconds !== null && `after ${duration(seconds)}`, failed && `on ${failed}: ${cause}`];
  const headings = [
    ["Choice", "Worker", "Why"].map((title) => heading(title)),
    ["Predicted hit", "Cost"].map((title) => heading(title, true)),
    heading("Terms of the cost"),
  ];
  const sides = decode ? { Prefill: prefill, Decode: decode } : { "Prefill and decode": prefill };
  const rows = Object.entries(sides).map(([side, choice]) => [
    choiceRow("tr.choice", side, choice, reasonFor(choice), format),
    choice.runner_up && choiceRow("tr.choice.rival", "Runner-up", choice.runner_up, UNKNOWN, format),
  ]);
  return [
    el("h3", `Attempt ${number}${kind === "first" ? "" : `, a ${kind}`}: ${ending.filter(Boolean).join(" ")}`),
    table(`Attempt ${number}`, headings, rows),
  ];
}

function reasonFor({ why, cost, runner_up: rival }) {
  return why === "cheapest" && cost === rival.cost ? "A tie, and its turn" : (WHY[why] ?? why);
}

function choiceRow(selector, side, choice, why, format) {
  const isPriced = Object.keys(choice.terms).length > 0; // A rank without a rival is not.
  return el(
    selector,
    el("th", { scope: "row" }, side),
    el("td", el("b", rankName(choice))),
    el("td", why),
    el("td.num", whole(choice.cached_tokens)),
    el("td.num", isPriced ? format(choice.cost) : UNKNOWN),
    el(
      "td.terms",
      termsOf(choice).map(([name, value]) => [el("span.term", `${name} ${format(value)}`), " "]),
    ),
  );
}

/** Those that are not 0, the largest first. */
const termsOf = ({ terms }) =>
  Object.entries(terms)
    .filter(([, value]) => value)
    .sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));

function legend(attempts) {
  const choices = attempts.flatMap(({ prefill, decode }) => [prefill, prefill.runner_up, decode, decode?.runner_up]);
  const shown = new Set(choices.filter(Boolean).flatMap((each) => termsOf(each).map(([name]) => name)));
  const entries = Object.entries(TERMS).filter(([name]) => shown.has(name));
  return (
    entries.length > 0 && [
      note("A cost is the sum of its terms, as the router estimated them when it chose. Lower is better."),
      el(
        "dl.terms-legend",
        entries.map(([name, meaning]) => [el("dt", name), el("dd", meaning)]),
      ),
    ]
  );
}
