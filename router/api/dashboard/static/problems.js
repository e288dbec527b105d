// The list of findings. layout.css hides its card while it is empty.

import { el } from "./dom.js";
import { findings } from "./findings.js";
import { counted } from "./format.js";
import { action, badge, prose } from "./parts.js";

export function problemsPanel(view) {
  const found = findings(view);
  return found.length > 0 && el("ul.problems", found.map(problem));
}

const problem = ({ tone, title, lines, more }) =>
  el(
    "li",
    el("div", badge(tone, title)),
    el(
      "div",
      lines.map((line) => el("p", prose(line))),
      more && action("filter", more.filter, `Show all ${counted(more.count, "worker")}`),
    ),
  );
