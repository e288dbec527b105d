// The table of workers, which can be filtered and sorted. By default those in trouble come first.

import { meter } from "./charts.js";
import { el } from "./dom.js";
import { hasWarning } from "./findings.js";
import { counted, percent, UNKNOWN, whole } from "./format.js";
import { sum } from "./numbers.js";
import { action, badge, disclosure, empty, heading, note, table } from "./parts.js";
import { mostPressing, verdictOf } from "./verdicts.js";
import { workerDetails } from "./worker_details.js";

const FIRST_ROWS = 20;
const ALL = "all workers";
const STATE_TONES = { ready: "good", draining: "idle", down: "bad" };
const NAMES = new Intl.Collator("en", { numeric: true });

const figureColumn = (title, value, format = whole) => ({
  title,
  value,
  isNumber: true,
  cell: (row) => format(value(row)),
});
const tierColumn = (title, tier) => ({
  ...figureColumn(title, ({ ranks }) => sum(ranks, (rank) => rank.tiers[tier])),
  isOptional: true,
});

// Sorting puts text in ascending order and numbers in descending order.
const COLUMNS = [
  { title: "Worker", value: ({ id }) => id },
  { title: "Role", value: ({ role }) => role, cell: ({ role }) => role },
  { title: "State", value: trouble, cell: stateCell },
  { title: "Device blocks", value: (row) => row.active_blocks / row.capacity, cell: blocksCell },
  { ...figureColumn("Active", (row) => row.active_blocks), colour: "hit", cell: activeCell },
  { ...figureColumn("Cached", (row) => row.cached_blocks), colour: "gain" },
  tierColumn("Host", "host"),
  tierColumn("Storage", "storage"),
  figureColumn("In flight", (row) => row.inflight_requests),
  figureColumn("Hit rate", ({ tokens }) => tokens?.cached / tokens?.prompt, percent),
  { ...figureColumn("Predicted", ({ tokens }) => tokens?.predicted / tokens?.prompt), cell: predictedCell },
  { title: "Cache", value: ({ verdict }) => verdict?.short ?? UNKNOWN, cell: verdictCell },
];

export function workersPanel({ fleet, period, cache, choices }) {
  if (!fleet.workers.length) return empty("There are no workers.");
  const tiersOf = new Map(cache?.workers.map(({ id, tiers }) => [id, mostPressing(tiers)]));
  const all = fleet.workers.map((worker) => ({
    ...worker,
    capacity: sum(worker.ranks, (rank) => rank.capacity_blocks ?? NaN),
    tokens: period?.workers.get(worker.id),
    verdict: tiersOf.get(worker.id) && verdictOf(tiersOf.get(worker.id)),
  }));
  const rows = sorted(all.filter(matcher(choices.filter)), choices.sort);
  if (!rows.length) return empty(`None of the ${counted(all.length, "worker")} matches the filter.`);
  const columns = COLUMNS.filter(({ isOptional, value }) => !isOptional || all.some(value));
  const showsAll = choices.opened.has(ALL);
  return [
    table(
      "Worker table",
      columns.map((column) => sortHeading(column, choices.sort)),
      (showsAll ? rows : rows.slice(0, FIRST_ROWS)).map((row) => workerRows(row, columns, choices, fleet)),
    ),
    note("Open a worker for its ranks and warnings, or to drain it."),
    rows.length > FIRST_ROWS &&
      el(
        "p.note",
        disclosure(
          ALL,
          showsAll ? `Show the first ${FIRST_ROWS}` : `Show all ${whole(rows.length)}`,
          choices,
        ),
      ),
  ];
}

function matcher(filter) {
  const words = filter.toLowerCase().split(/\s+/);
  return ({ id, url, role, state, engine, models, warnings }) => {
    const text = [id, url, role, state, engine, ...models, ...warnings].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
}

function sorted(rows, { by, isReversed }) {
  const { value } = COLUMNS.find(({ title }) => title === by);
  const known = (number) => (Number.isFinite(number) ? number : -1);
  const compare = (a, b) => (typeof a === "string" ? NAMES.compare(a, b) : known(b) - known(a));
  return rows.sort((a, b) => compare(value(a), value(b)) * (isReversed ? -1 : 1));
}

function sortHeading({ title, isNumber, colour }, { by, isReversed }) {
  const isAscending = ["Worker", "Role", "Cache"].includes(title) !== isReversed;
  const order = title === by && (isAscending ? "ascending" : "descending");
  return heading(action("sort", title, colour ? el(`span.key.${colour}`, title) : title), isNumber, {
    "aria-sort": order,
  });
}

function workerRows(row, columns, choices, fleet) {
  const id = `worker ${row.id}`;
  return [
    el(
      "tr",
      el("th", { scope: "row" }, disclosure(id, row.id, choices)),
      columns.slice(1).map(({ cell, isNumber }) => el(isNumber ? "td.num" : "td", cell(row))),
    ),
    choices.opened.has(id) &&
      el("tr.details", el("td", { colspan: columns.length }, workerDetails(row, fleet.drain_note))),
  ];
}

function trouble({ state, warnings }) {
  return 4 * (state === "down") + 2 * (warnings.length > 0) + (state === "draining");
}

function stateCell({ state, warnings, is_stopped: isStopped }) {
  return [
    badge(STATE_TONES[state], isStopped ? "drained, stopped" : state),
    warnings.length > 0 && [" ", badge("warn", counted(warnings.length, "warning"))],
  ];
}

function blocksCell({ active_blocks: active, cached_blocks: cached, capacity }) {
  if (!capacity) return el("span.muted", "size unknown");
  const bar = meter(["gain", cached / capacity], ["hit", active / capacity]);
  return el("div.blocks", bar, el("span.muted", `of ${whole(capacity)}`));
}

function activeCell({ active_blocks: active, waiting_blocks: waiting }) {
  const title = "Its KV memory is full, so requests wait in the engine for this many more blocks.";
  return [whole(active), waiting > 0 && el("div.terms.warning", { title }, `${whole(waiting)} more waiting`)];
}

function predictedCell(row) {
  const share = percent(row.tokens?.predicted / row.tokens?.prompt);
  return hasWarning(row, "hits_mispredicted") ? badge("warn", share) : share;
}

function verdictCell({ id, verdict }) {
  return verdict
    ? action("scope", id, badge(verdict.tone, verdict.short), { title: "Show its cache ages" })
    : UNKNOWN;
}
