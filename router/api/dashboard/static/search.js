// Finds a request by its id, on any replica. What is found stays until the next search.

import { call } from "./api.js";
import { ACTIONS } from "./choices.js";
import { byId, el } from "./dom.js";
import { counted } from "./format.js";
import { currentKey } from "./key.js";
import { note } from "./parts.js";
import { story } from "./story.js";

let search = null;

/** Calls `onChange` when a search begins, ends or is cleared. */
export function watchSearch(onChange) {
  const field = byId("search");
  async function find() {
    const own = (search = field.value.trim() ? { id: field.value.trim() } : null);
    onChange();
    if (!own) return;
    // In the path, a browser or a proxy would rewrite an id such as ".." or "a//b".
    Object.assign(own, await call(`admin/requests?${new URLSearchParams({ id: own.id })}`, currentKey()));
    onChange();
  }
  byId("search-form").addEventListener("submit", (event) => {
    event.preventDefault();
    find();
  });
  field.addEventListener("input", () => field.value || find());
  byId("forget-key").addEventListener("click", () => {
    field.value = "";
    find();
  });
  ACTIONS.find = (id) => {
    field.value = id;
    field.focus();
    return find();
  };
}

export function foundPanel({ fleet }) {
  if (!search) return null;
  if (!search.reply) return note(search.message ?? "Searching…");
  const { requests, incomplete } = search.reply;
  return [
    !requests.length && note(`No request has the id ${search.id}. It may be too old, or older than the router.`),
    requests.length > 1 && note(`${counted(requests.length, "request")} have this id. The newest is first.`),
    incomplete && el("p.note.warning", `Not every replica could be asked: ${incomplete}.`),
    requests.map((request) => story(request, fleet.policy)),
  ];
}
