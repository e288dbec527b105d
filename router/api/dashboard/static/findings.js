// What is wrong with the fleet now, the worst first. A finding has a `tone`, a `title` and `lines` of text.

import { counted, duration, percent, tally, whole } from "./format.js";
import { meanOf, shareAbove } from "./numbers.js";

const NOTABLE_FAILURES = 0.01;
const GRAVE_FAILURES = 0.25;
const NOTABLE_LATENESS = 0.1;
const EXAMPLES = 3;
const REASONS_TO_BE_DOWN = new Set([
  ...["unreachable", "unhealthy", "unexpected_reply", "unauthorized"],
  ...["hung", "asleep", "no_routes", "role"],
]);

export function findings({ fleet, period, readiness }) {
  const found = [
    ...unservedModels(fleet, period).map(unserved),
    notServing(fleet, readiness),
    failing(period),
    emptyAliases(fleet),
    ...workerWarnings(fleet.workers),
    ...storeTrouble(fleet.store),
    ...discoveryTrouble(fleet.discovery),
    late(period),
  ].filter(Boolean);
  return [...found.filter(({ tone }) => tone === "bad"), ...found.filter(({ tone }) => tone !== "bad")];
}

export const hasWarning = ({ warnings }, ...reasons) =>
  warnings.some((each) => reasons.includes(each.split(":")[0]));

/** A model whose workers were removed may have been retired, so it counts only while requests fail. */
export const unservedModels = ({ models }, { failures }) =>
  models.filter(
    ({ state, alias_for: targets }) => state === "down" || (state === "removed" && !targets.length && failures.no_worker),
  );

/** It is most likely a mistake in the config file, but the models may also be yet to come. */
function emptyAliases({ models }) {
  const lines = models
    .filter(({ state, alias_for: targets }) => state === "removed" && targets.length)
    .map(({ name, alias_for: targets }) => `Requests for ${name} fail, since no worker has ${targets.join(" or ")}.`);
  return listed("alias without a model", lines);
}

function unserved({ name, state, workers }) {
  const cause =
    state === "down"
      ? `Its workers: ${tally(workers)}. Bring one back, or undo a drain.`
      : "Its last worker has been removed. Add one, or move its clients to another model.";
  return { tone: "bad", title: "model is down", lines: [`Requests for ${name} get a 503. ${cause}`] };
}

function notServing({ workers, discovery }, { obstacle }) {
  if (!obstacle) return null;
  if (!workers.length) {
    const advice =
      "Start the router with --worker, or --prefill and --decode, or add one with `POST /admin/workers`.";
    const searches = discovery.sources.map(({ source, target }) => `${source} ${target} has given none.`);
    return { tone: "bad", title: "no workers", lines: searches.length ? searches : [advice] };
  }
  const hasReady = (role) => workers.some((worker) => worker.role === role && worker.state === "ready");
  const isSplit = workers.some(({ role }) => role !== "worker");
  const lacking = (isSplit ? ["prefill", "decode"] : []).filter((role) => !hasReady(role));
  const lines = [obstacle, ...lacking.map((role) => `No ${role} worker is ready.`)];
  return { tone: "bad", title: "not ready", lines };
}

function failing({ failed, failures, requests, label }) {
  if (!(failed / requests >= NOTABLE_FAILURES)) return null;
  return {
    tone: failed / requests >= GRAVE_FAILURES ? "bad" : "warn",
    title: "failed requests",
    lines: [`${whole(failed)} of ${counted(requests, "request")} ${label}: ${tally(failures)}.`],
  };
}

function late({ bounds, latency, ttftTarget, label }) {
  const share = shareAbove(bounds, latency.time_to_first_token.counts, ttftTarget);
  if (!(share >= NOTABLE_LATENESS)) return null;
  const mean = (phase) => duration(meanOf(latency[`request_${phase}_time`]));
  const lines = [
    `At least ${percent(share)} missed the --ttft-target of ${duration(ttftTarget)} ${label}.`,
    `On average: queue ${mean("queue")}, prefill ${mean("prefill")}, hand-off ${mean("handoff")}.`,
  ];
  return { tone: "warn", title: "slow first tokens", lines };
}

/** One finding for each reason, however many workers share it. */
function workerWarnings(workers) {
  const byReason = new Map();
  for (const worker of workers) {
    for (const warning of worker.warnings) {
      const [, reason, text] = warning.match(/^([^:]*):? ?(.*)$/s);
      if (!byReason.has(reason)) byReason.set(reason, []);
      byReason.get(reason).push({ worker, text });
    }
  }
  return [...byReason].map(([reason, cases]) => ({
    tone: REASONS_TO_BE_DOWN.has(reason) ? "bad" : "warn",
    title: reason,
    lines: cases.slice(0, EXAMPLES).map(({ worker, text }) => `${worker.id}: ${text}`),
    more: cases.length > EXAMPLES && { filter: `${reason}:`, count: cases.length },
  }));
}

function storeTrouble({ state, address, error, skipped_workers: skipped }) {
  const outage = `${address}: ${error ?? state}. This replica routes on what it knows itself.`;
  const skips = Object.entries(skipped).map(([id, reason]) => `${id}: ${reason}`);
  return [listed(`Redis is ${state}`, state === "ok" ? [] : [outage]), listed("skipped workers", skips)];
}

function discoveryTrouble({ sources, skipped_pods: pods, needs_restart: settings }) {
  const failures = sources
    .filter(({ state }) => state === "failing")
    .map(({ source, target, last_error: error }) => `${source} ${target}: ${error}`);
  const skips = pods.map(({ pod, reason, detail }) => `${pod}: ${reason}: ${detail}`);
  const changes = settings.map((name) => `\`${name}\` has changed in the config file.`);
  return [
    listed("discovery is failing", failures),
    listed("skipped pods", skips),
    listed("restart needed", changes),
  ];
}

function listed(title, lines) {
  const rest = lines.length > EXAMPLES ? [`And ${whole(lines.length - EXAMPLES)} more.`] : [];
  return lines.length > 0 && { tone: "warn", title, lines: [...lines.slice(0, EXAMPLES), ...rest] };
}
