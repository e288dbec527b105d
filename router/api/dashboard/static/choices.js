// What the operator has chosen to look at, and the actions of the page's buttons.

import { byId } from "./dom.js";

export const choices = { opened: new Set(), sort: { by: "State", isReversed: false } };

/** Calls `onChange` after every choice. */
export function watchChoices(onChange) {
  for (const id of ["scope", "filter"]) byId(id).addEventListener("input", onChange);
  byId("panels").addEventListener("click", ({ target }) => {
    const button = target.closest("[data-action]");
    if (!button) return;
    const work = ACTIONS[button.dataset.action](button.dataset.value);
    onChange();
    work?.then(onChange);
  });
}

/** By name. Other modules add their own, which may be async. */
export const ACTIONS = {
  toggle(id) {
    if (!choices.opened.delete(id)) choices.opened.add(id);
  },
  sort(by) {
    choices.sort = { by, isReversed: choices.sort.by === by && !choices.sort.isReversed };
  },
  filter(text) {
    byId("filter").value = text;
    byId("filter").focus();
  },
  scope(workerId) {
    byId("scope").value = workerId;
    byId("scope").focus();
  },
};
