// How many workers each model needs. The router words the advice.

import { el } from "./dom.js";
import { counted } from "./format.js";
import { prose } from "./parts.js";

const MOST_MODELS = 3;

/** The models that lack the most workers come first. */
export function fleetSize(sizing) {
  const models = [...(sizing?.models ?? [])].sort((one, other) => lacking(other) - lacking(one));
  const lines = models.slice(0, MOST_MODELS).map(({ model, text }) => {
    const title = models.length > 1 ? `Fleet size of ${model}. ` : "Fleet size. ";
    return el("p.reason.fleet-size", el("b", title), prose(text));
  });
  const rest = models.length - lines.length;
  return rest ? [...lines, el("p.reason", `/admin/sizing has ${counted(rest, "more model")}.`)] : lines;
}

const lacking = ({ roles }) =>
  roles.reduce((sum, { desired_workers: desired, workers }) => sum + Math.max(0, desired - workers), 0);
