// The admin key and the form that asks for it. The key outlasts a reload, but not the tab.

import { byId } from "./dom.js";

// Routers under different prefixes of one host share a storage.
const ITEM = `kvrouter-admin-key ${location.pathname}`;

let key = withStorage((storage) => storage.getItem(ITEM));

export const currentKey = () => key;

/** Calls `onChange` whenever the operator gives or drops a key. */
export function watchKey(onChange) {
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    keep(byId("key").value.trim());
    byId("key").value = byId("key-error").textContent = "";
    onChange();
  });
  byId("forget-key").addEventListener("click", () => {
    keep(null);
    onChange();
  });
}

export function askForKey() {
  byId("key-error").textContent = key ? "The router refused that key." : "";
  keep(null);
  byId("forget-key").hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
}

export function stopAsking() {
  byId("key-form").hidden = true;
  byId("forget-key").hidden = !key;
}

function keep(value) {
  key = value;
  withStorage((storage) => (value ? storage.setItem(ITEM, value) : storage.removeItem(ITEM)));
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // The browser blocks storage, so a reload will ask again.
  }
}
