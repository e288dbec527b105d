// Small pieces that several panels share. A tone is "good", "warn", "bad" or "idle".

import { meter } from "./charts.js";
import { el } from "./dom.js";

export const badge = (tone, text) => el(`span.badge.${tone}`, text);

export const note = (...text) => el("p.note", ...text);

export const empty = (...text) => el("p.empty", ...text);

/** main.js carries out the action, by its name in choices.js. */
export const action = (name, value, label, attributes = {}) =>
  el("button.plain", { type: "button", "data-action": name, "data-value": value, ...attributes }, label);

export const disclosure = (id, label, choices) =>
  action("toggle", id, label, { "aria-expanded": String(choices.opened.has(id)) });

export const heading = (title, isNumber = false, attributes = {}) =>
  el(isNumber ? "th.num" : "th", { scope: "col", ...attributes }, title);

/** A table that scrolls sideways by itself in a narrow window, also from the keyboard. */
export const table = (label, headings, rows) =>
  el(
    "div.scroll",
    { role: "group", "aria-label": label, tabindex: 0 },
    el("table", el("thead", el("tr", headings)), el("tbody", rows)),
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
