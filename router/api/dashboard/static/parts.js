// Small pieces that several panels share. A tone is "good", "warn", "bad" or "idle".

import { meter } from "./charts.js";
import { el } from "./dom.js";
import { UNKNOWN } from "./format.js";

const NARROW_COLUMNS = 5; // As many as fit on a phone.

export const badge = (tone, text) => el(`span.badge.${tone}`, text);

export const note = (...text) => el("p.note", ...text);

export const empty = (...text) => el("p.empty", ...text);

/** choices.js carries out the action, by its name. */
export const action = (name, value, label, attributes = {}) =>
  el("button.plain", { type: "button", "data-action": name, "data-value": value, ...attributes }, label);

export const disclosure = (id, label, choices) =>
  action("toggle", id, label, { "aria-expanded": String(choices.opened.has(id)) });

export const heading = (title, isNumber = false, attributes = {}) =>
  el(isNumber ? "th.num" : "th", { scope: "col", ...attributes }, title);

/** Each cell is labelled with its column's title, which tables.css shows where a row becomes a card. */
export function table(label, headings, rows) {
  const [head, body] = [el("tr", headings), el("tbody", rows)];
  for (const { cells } of body.rows) {
    [...cells].forEach((cell, index) => index && (cell.dataset.label = head.cells[index].textContent));
  }
  const content = el("table", el("thead", head), body);
  const selector = head.cells.length > NARROW_COLUMNS ? "div.scroll.wide" : "div.scroll";
  return el(selector, { role: "group", "aria-label": label, tabindex: 0 }, content);
}

export const facts = (texts) =>
  el(
    "dl.facts",
    Object.entries(texts).map(([name, text]) => el("div", el("dt", name), el("dd", text || UNKNOWN))),
  );

/** Sets flags and variables apart, so that the setting to change catches the eye. */
export const prose = (text) =>
  text
    .split(/(`[^`]+`|(?<![\w-])--[a-z][\w-]*)/)
    .map((piece, index) => (index % 2 ? el("code", piece.replaceAll("`", "")) : piece));

/** The body of one of the three cards at the top. */
export const answer = ({ tone, headline, text }, figures = []) => [
  el(`p.answer.${tone}`, headline),
  el("p.reason", prose(text)),
  figures.length > 0 && el("div.figures", figures),
];

export const figure = (label, value, ...layers) => [el("span", label), meter(...layers), el("b", value)];

/** Text that is cut where it would widen a table. */
export const clipped = (selector, text) => el(`${selector}.clipped`, { title: text }, text);
