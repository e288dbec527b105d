// Is the fleet working? This sums up the findings, which problems.js lists.

import { findings, unservedModels } from "./findings.js";
import { counted, some, tally, whole } from "./format.js";
import { answer, figure } from "./parts.js";

const ROLES = { prefill: "Prefill", decode: "Decode", worker: "Unsplit" };

export function healthAnswer(view) {
  if (view.isCutOff) {
    return answer({ tone: "bad", headline: "Cannot tell", text: "The page is cut off from the router." });
  }
  const { workers } = view.fleet;
  const { tone, headline, text } = judge(view);
  return answer({ tone, headline, text: census(workers) + text }, readyByRole(workers));
}

function judge(view) {
  const found = findings(view);
  if (!found.length) {
    return { tone: "good", headline: "Yes", text: outcomes(view.period) + retired(view.fleet) };
  }
  const { tone } = found[0];
  const serving = `${tone === "bad" ? "Not fully:" : "Yes, with"} ${counted(found.length, "problem")}`;
  const unserved = unservedModels(view.fleet, view.period).map(({ name }) => name);
  const notReady = view.readiness.obstacle && "No: it is not ready";
  const headline = unserved.length ? `No: ${some(unserved)} cannot be served` : notReady || serving;
  return { tone, headline, text: `See below: ${some(found.map(({ title }) => title))}.` };
}

function outcomes({ requests, failed, clientErrors, label }) {
  const mistakes = tally(clientErrors) && ` Client errors: ${tally(clientErrors)}.`;
  return `${whole(failed)} of ${counted(requests, "request")} failed ${label}.${mistakes}`;
}

function retired({ models }) {
  const names = models.filter(({ state }) => state === "removed").map(({ name }) => name);
  return names.length ? ` No worker is left for ${some(names)}.` : "";
}

function census(workers) {
  const states = {};
  for (const { state } of workers) states[state] = (states[state] ?? 0) + 1;
  return workers.length ? `Workers: ${tally(states)}. ` : "";
}

function readyByRole(workers) {
  return Object.entries(ROLES).flatMap(([role, name]) => {
    const members = workers.filter((worker) => worker.role === role);
    if (!members.length) return [];
    const ready = members.filter(({ state }) => state === "ready").length;
    const count = `${whole(ready)} of ${whole(members.length)}`;
    return [figure(`${name} ready`, count, ["ready", ready / members.length])];
  });
}
