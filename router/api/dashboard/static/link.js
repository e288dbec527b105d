// Says whether what the page shows is live, and why not.

import { byId, show } from "./dom.js";
import { span } from "./format.js";
import { badge } from "./parts.js";

export function showLink(feed) {
  const { tone, word, text } = linkOf(feed);
  const hasFigures = Boolean(feed.replies.fleet);
  show(byId("link"), badge(tone, word));
  show(byId("notice-text"), text);
  // The age is outside the alert, or a screen reader would read it out every second.
  show(byId("notice-age"), text && hasFigures && `Grey figures are ${span(feed.age)} old.`);
  Object.assign(byId("notice"), { hidden: !text, className: `notice ${tone}` });
  byId("panels").classList.toggle(
    "stale",
    feed.isLate && !feed.isPaused && !Object.keys(feed.failures).length,
  );
  document.title = text ? `${word} · kvrouter` : "kvrouter";
}

function linkOf(feed) {
  const [failure] = Object.values(feed.failures);
  if (feed.needsKey) return { tone: "idle", word: "Locked" };
  if (feed.isPaused || document.hidden) return { tone: "idle", word: "Paused" };
  if (failure?.status === 403) return { tone: "bad", word: "Refused", text: failure.message };
  if (failure) {
    const word = feed.failures.fleet?.status === 0 ? "Unreachable" : "Stale";
    return { tone: "bad", word, text: `${failure.message} The page keeps trying.` };
  }
  if (feed.age === null) return { tone: "idle", word: "Connecting" };
  if (feed.isLate) return { tone: "warn", word: "Stale", text: "Waiting for the router to answer." };
  return { tone: "good", word: "Live" };
}
