// Draws each panel from the routes that it needs, whenever they or the operator's choices change.

import { agesPanel, scopeOptions } from "./ages.js";
import { choices, watchChoices } from "./choices.js";
import { conversationsPanel } from "./conversations.js";
import { byId, show } from "./dom.js";
import { watchDrains } from "./drain.js";
import { Feed } from "./feed.js";
import { span } from "./format.js";
import { healthAnswer } from "./health_answer.js";
import { askForKey, stopAsking, watchKey } from "./key.js";
import { latencyPanel } from "./latency.js";
import { showLink } from "./link.js";
import { empty } from "./parts.js";
import { problemsPanel } from "./problems.js";
import { requestsPanel } from "./requests.js";
import { routingAnswer } from "./routing_answer.js";
import { foundPanel, watchSearch } from "./search.js";
import { sizeAnswer } from "./size_answer.js";
import { tenantsPanel } from "./tenants.js";
import { tilesPanel } from "./tiles.js";
import { periodOf } from "./traffic.js";
import { workersPanel } from "./workers.js";

const PANELS = [
  ["about", about, ["fleet", "traffic"]],
  ["found", foundPanel, ["fleet"]],
  ["size-answer", sizeAnswer, ["cache"]],
  ["routing-answer", routingAnswer, ["fleet", "traffic"]],
  ["health-answer", healthAnswer, ["fleet", "traffic", "readiness"]],
  ["problems", problemsPanel, ["fleet", "traffic", "readiness"]],
  ["tiles", tilesPanel, ["traffic"]],
  ["conversations", conversationsPanel, ["traffic"]],
  ["ages", agesPanel, ["cache"]],
  ["latency", latencyPanel, ["traffic"]],
  ["workers", workersPanel, ["fleet"]],
  ["tenants", tenantsPanel, ["tenants"]],
  ["requests", requestsPanel, ["requests"]],
];

const routes = () => ({
  fleet: "admin/workers",
  traffic: `admin/traffic?period=${byId("period").value}`,
  cache: "admin/cache",
  sizing: "admin/sizing",
  requests: `admin/requests?errors=${byId("only").value}`,
  readiness: "ready",
  ...(feed.replies.fleet?.has_tenants && { tenants: "admin/tenants" }),
});

const feed = new Feed(routes, () => {
  if (feed.needsKey) askForKey();
  else stopAsking();
  draw();
});

function draw() {
  showLink(feed);
  showScopes(feed.replies.cache);
  const view = {
    ...feed.replies,
    isCutOff: Boolean(feed.failures.fleet),
    period: feed.replies.traffic && periodShown(),
    choices: { ...choices, scope: byId("scope").value, filter: byId("filter").value },
  };
  byId("panels").hidden = byId("about").hidden = !view.fleet;
  byId("tenants-card").hidden = !view.tenants;
  for (const [id, panel, needs] of PANELS) {
    show(byId(id), needs.every((name) => view[name]) ? panel(view) : empty("Not available."));
    byId(id).classList.toggle(
      "stale",
      needs.some((name) => feed.failures[name]),
    );
  }
}

/** Cache figures are the fleet's, so traffic's must say when they are only a part of it. */
function periodShown() {
  const period = periodOf(feed.replies.traffic);
  const hasPeers = feed.replies.fleet?.store.replicas.length > 1;
  return hasPeers ? { ...period, label: `${period.label}, on this replica` } : period;
}

function showScopes(cache) {
  const select = byId("scope");
  const chosen = select.value;
  show(select, scopeOptions(cache));
  // Options are edited in place, so the selected one may now name another worker.
  if (select.value !== chosen) select.value = cache?.workers.some(({ id }) => id === chosen) ? chosen : "";
}

function about({ fleet: { policy, store }, traffic }) {
  const replicas = store.replica && `replica ${store.replica} (${store.replicas.length} live)`;
  const facts = [`policy ${policy}`, `store ${store.kind}`, replicas, `up ${span(traffic.uptime_seconds)}`];
  return facts.filter(Boolean).join(" · ");
}

function setPaused(isPaused) {
  feed.isPaused = isPaused;
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
  feed.poll();
  showLink(feed);
}

byId("pause").addEventListener("click", () => setPaused(!feed.isPaused));
watchKey(() => setPaused(false));
for (const id of ["period", "only"]) byId(id).addEventListener("input", () => feed.poll(true));
watchSearch(draw);
watchDrains(() => feed.poll(true));
watchChoices(draw);
setInterval(() => showLink(feed), 1000);
setPaused(false);
