// What each tenant has used. The card shows only if the config file lists tenants.

import { meter } from "./charts.js";
import { el } from "./dom.js";
import { compact, percent, rounded, whole } from "./format.js";
import { sum } from "./numbers.js";
import { clipped, disclosure, empty, heading, note, table } from "./parts.js";

const FIRST_ROWS = 10;
const ALL = "all tenants";
const FIGURES = {
  Share: (tenant) => rounded(tenant.share),
  "In flight": (tenant) => whole(tenant.inflight_requests),
  Requests: (tenant) => whole(tenant.requests),
  Refused: (tenant) => whole(tenant.refused_requests),
  "Prompt tokens": (tenant) => compact(tenant.prompt_tokens),
  "Hit rate": (tenant) => percent(tenant.cached_tokens / tenant.prompt_tokens),
  "Output tokens": (tenant) => compact(tenant.completion_tokens),
};

export function tenantsPanel({ tenants: { tenants, incomplete }, choices }) {
  if (!tenants.length) return empty("The list of tenants is empty.");
  const allSeconds = sum(tenants, (each) => each.gpu_seconds);
  const busiestFirst = [...tenants].sort((a, b) => b.gpu_seconds - a.gpu_seconds);
  const showsAll = choices.opened.has(ALL);
  const rows = (showsAll ? busiestFirst : busiestFirst.slice(0, FIRST_ROWS)).map((tenant) => {
    const part = tenant.gpu_seconds / allSeconds;
    return el(
      "tr",
      el("th", { scope: "row" }, el("b", clipped("div", tenant.name))),
      el("td", el("div.blocks", meter(["hit", part]), el("span.muted", percent(part)))),
      Object.values(FIGURES).map((figure) => el("td.num", figure(tenant))),
    );
  });
  const figures = Object.keys(FIGURES).map((title) => heading(title, true));
  const toggle = showsAll ? `Show the first ${FIRST_ROWS}` : `Show all ${whole(tenants.length)}`;
  return [
    table("Tenant table", [heading("Tenant"), heading("GPU time"), figures], rows),
    note("Totals over all replicas, since each started. GPU time is the router's estimate."),
    incomplete && el("p.note.warning", `Not every replica could be asked: ${incomplete}.`),
    tenants.length > FIRST_ROWS && note(disclosure(ALL, toggle, choices)),
  ];
}
