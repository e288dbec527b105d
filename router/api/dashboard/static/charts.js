// Drawings. Their sizes are SVG attributes, since the page's policy forbids inline styles.

import { el } from "./dom.js";

const asPercent = (share) => `${(100 * Math.min(Math.max(share || 0, 0), 1)).toFixed(2)}%`;

/** A bar whose layers, each a colour's class and a share, all start at the left. */
export const meter = (...layers) =>
  el(
    "svg.meter",
    { "aria-hidden": "true" },
    layers.map(([colour, share]) => el(`rect.${colour}`, { width: asPercent(share), height: "100%" })),
  );

/** A line from zero up, which skips the steps that have no value. */
export function sparkline(values, top = 0) {
  const known = [...values.entries()].filter(([, value]) => Number.isFinite(value));
  const highest = Math.max(top, ...known.map(([, value]) => value)) || 1;
  const xs = known.map(([index]) => ((100 * index) / (values.length - 1)).toFixed(1));
  const line = known
    .map(([, value], index) => `${xs[index]},${(29 - (24 * value) / highest).toFixed(1)}`)
    .join("L");
  return el(
    "svg.sparkline",
    { viewBox: "0 0 100 30", preserveAspectRatio: "none", "aria-hidden": "true" },
    known.length > 1 && [
      el("path.area", { d: `M${xs[0]},30L${line}L${xs.at(-1)},30Z` }),
      el("path.stroke", { d: `M${line}` }),
    ],
  );
}

const LABEL_PX = 18;

/**
 * Stacked bars above and below one axis. Each column has a `tip`, the `edge` that ends it, and on each side
 * (`above`, `below`) a `label` and `bars` of a colour's class and a share.
 */
export function mirroredBars(description, columns, height) {
  const middle = (height - LABEL_PX) / 2;
  const length = (side) => side.bars.reduce((total, [, share]) => total + share, 0);
  const longest = Math.max(...columns.flatMap(({ above, below }) => [length(above), length(below)])) || 1;
  const at = (position) => asPercent(position / columns.length);

  function stack({ bars, label }, index, direction) {
    let reach = 1;
    const rects = bars.map(([colour, share]) => {
      const size = share && Math.max(1, ((middle - LABEL_PX) * share) / longest);
      const y = direction < 0 ? middle - reach - size : middle + reach;
      reach += size;
      return el(`rect.${colour}`, { x: at(index + 0.12), width: at(0.76), y, height: size, rx: 2 });
    });
    return [rects, el("text.value", { x: at(index + 0.5), y: middle + 4 + direction * (reach + 8) }, label)];
  }

  return el(
    "svg.mirror",
    { role: "img", "aria-label": description, height },
    columns.map(({ above, below, edge, tip }, index) =>
      el(
        "g",
        el("title", tip),
        el("rect.hover", { x: at(index), width: at(1), height: 2 * middle }),
        edge && el("line.grid", { x1: at(index + 1), x2: at(index + 1), y2: 2 * middle }),
        edge && el("text.edge", { x: at(index + 1), y: 2 * middle + 14 }, edge),
        stack(above, index, -1),
        stack(below, index, 1),
      ),
    ),
    el("line.axis", { x2: "100%", y1: middle, y2: middle }),
  );
}
