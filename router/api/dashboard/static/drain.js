// Drains a worker, or undoes that. What a drain cannot promise is said beside the button, before it is pressed.

import { call } from "./api.js";
import { ACTIONS } from "./choices.js";
import { el } from "./dom.js";
import { counted } from "./format.js";
import { currentKey } from "./key.js";
import { action, prose } from "./parts.js";

let refusal = {};

/** Calls `onChange` after the router has answered. */
export function watchDrains(onChange) {
  const sending = (method) => async (id) => {
    const { message } = await call(`admin/workers/${encodeURIComponent(id)}/drain`, currentKey(), method);
    refusal = { id, message };
    await onChange();
  };
  Object.assign(ACTIONS, { drain: sending("POST"), undrain: sending("DELETE") });
}

export function drainControl(worker, drainNote) {
  const { id, state } = worker;
  return el(
    "div.drain",
    state === "draining" ? action("undrain", id, "Undo the drain") : action("drain", id, "Drain"),
    el("span.muted", progress(worker)),
    drainNote && el("span.warning", prose(drainNote)),
    refusal.id === id && refusal.message && el("span.warning", { role: "alert" }, refusal.message),
  );
}

function progress({ state, is_stopped: isStopped, inflight_requests: running }) {
  if (state !== "draining") return "It would finish its requests, and get no new ones.";
  if (isStopped) return "Its engine does not answer. Start it, then undo the drain.";
  return running ? `It still has ${counted(running, "request")}.` : "It is idle, so its engine can be stopped.";
}
