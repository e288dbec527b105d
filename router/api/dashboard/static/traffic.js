// Turns the totals of /admin/traffic into the figures of a period.

import { span } from "./format.js";
import { sum } from "./numbers.js";

const KEPT_S = 900;
const SHORTEST_PERIOD_S = 10;
const CLOCK_SLACK_S = 15;
const TREND_STEPS = 30;
const NOT_FAILURES = new Set(["ok", "client_left"]);
const AT_START = { uptime_seconds: 0, requests: {}, latency: {}, workers: [] };

export class TrafficLog {
  #samples = [];
  #startedAt = 0;

  add(sample, nowSeconds) {
    const [last, startedAt] = [this.#samples.at(-1), nowSeconds - sample.uptime_seconds];
    // No difference spans a restart, two replicas, or the leaving of a model with its totals.
    const continues =
      last &&
      Math.abs(startedAt - this.#startedAt) < CLOCK_SLACK_S &&
      sample.uptime_seconds >= last.uptime_seconds &&
      Object.entries(last.requests).every(([outcome, count]) => count <= (sample.requests[outcome] ?? 0)) &&
      Object.entries(last.latency).every(([name, histogram]) => histogram.sum <= sample.latency[name].sum);
    const isRecent = (each) => each.uptime_seconds > sample.uptime_seconds - KEPT_S - CLOCK_SLACK_S;
    this.#samples = [...(continues ? this.#samples.filter(isRecent) : []), sample];
    this.#startedAt = startedAt;
  }

  /** The last so many seconds, or as much of them as the page has seen. `label` says which. */
  period(seconds) {
    const last = this.#samples.at(-1);
    const first = this.#samples.find((each) => each.uptime_seconds >= last.uptime_seconds - seconds);
    const seen = last.uptime_seconds - first.uptime_seconds;
    const isWholeLife = last.uptime_seconds <= seconds || seen < SHORTEST_PERIOD_S;
    return {
      ...difference(isWholeLife ? AT_START : first, last),
      label: isWholeLife
        ? `since the router started ${span(last.uptime_seconds)} ago`
        : `in the last ${span(seen)}`,
      trend: this.#trend(this.#samples.indexOf(first)),
    };
  }

  #trend(firstIndex) {
    const samples = this.#samples.slice(firstIndex);
    const stride = Math.max(1, Math.ceil((samples.length - 1) / TREND_STEPS));
    const marks = samples.filter((_, index) => (samples.length - 1 - index) % stride === 0);
    return marks.slice(1).map((mark, index) => difference(marks[index], mark));
  }
}

function difference(before, after) {
  const outcomes = Object.entries(after.requests).map(([name, count]) => [
    name,
    count - (before.requests[name] ?? 0),
  ]);
  const failures = outcomes.filter(([name]) => !NOT_FAILURES.has(name));
  const earlier = new Map(before.workers.map((worker) => [worker.id, worker]));
  const workers = new Map(
    after.workers.map((worker) => [worker.id, tokensSince(earlier.get(worker.id), worker)]),
  );
  const total = (field) => sum([...workers.values()], (tokens) => tokens[field]);
  return {
    seconds: after.uptime_seconds - before.uptime_seconds,
    requests: sum(outcomes, ([, count]) => count),
    served: (after.requests.ok ?? 0) - (before.requests.ok ?? 0),
    failed: sum(failures, ([, count]) => count),
    failures: Object.fromEntries(failures),
    open: after.open_requests,
    held: after.held_requests,
    ttftTarget: after.ttft_target_seconds,
    bounds: after.latency_bounds_seconds,
    latency: Object.fromEntries(
      Object.entries(after.latency).map(([name, now]) => [name, histogramSince(before.latency[name], now)]),
    ),
    tokens: { prompt: total("prompt"), cached: total("cached"), predicted: total("predicted") },
    workers,
  };
}

function tokensSince(before, after) {
  // A worker that was removed and added again counts from zero.
  const base = before?.prompt_tokens <= after.prompt_tokens ? before : {};
  const gain = (field) => Math.max(0, after[field] - (base[field] ?? 0));
  return {
    prompt: gain("prompt_tokens"),
    cached: gain("cached_tokens"),
    predicted: gain("predicted_cached_tokens"),
  };
}

const histogramSince = (before, after) => ({
  counts: after.counts.map((count, index) => count - (before?.counts[index] ?? 0)),
  sum: after.sum - (before?.sum ?? 0),
});
