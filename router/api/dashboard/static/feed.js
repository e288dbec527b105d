// Polls the router, and keeps the last reply of each route.

import { readAll } from "./api.js";
import { currentKey } from "./key.js";
import { sum } from "./numbers.js";

const INTERVAL_S = 2;
const LONGEST_INTERVAL_S = 10;
const RANKS_PER_EXTRA_SECOND = 128;
const LATE_S = 4;

const now = () => Date.now() / 1000;

export class Feed {
  replies = {};
  failures = {};
  isPaused = false;
  #readAt = {};
  #round = 0;
  #timer;
  #routes;
  #onChange;

  /** `routes` gives the paths to read now, by name. */
  constructor(routes, onChange) {
    this.#routes = routes;
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.needsKey || this.poll());
  }

  get needsKey() {
    return this.failures.fleet?.status === 401;
  }

  /** The seconds since the oldest reply on show was read, or null if there is none. */
  get age() {
    const times = Object.values(this.#readAt);
    return times.length ? now() - Math.min(...times) : null;
  }

  get isLate() {
    return this.age > this.#interval + LATE_S;
  }

  /** A large fleet's replies cost the router more, so it is asked less often. */
  get #interval() {
    const ranks = sum(this.replies.fleet?.workers ?? [], (worker) => worker.ranks.length);
    return Math.min(INTERVAL_S + Math.floor(ranks / RANKS_PER_EXTRA_SECOND), LONGEST_INTERVAL_S);
  }

  /** Reads now and from then on, or only now if paused and `isAskedFor`. It replaces any round under way. */
  async poll(isAskedFor = false) {
    const round = ++this.#round;
    clearTimeout(this.#timer);
    if ((this.isPaused && !isAskedFor) || document.hidden) return;
    const { replies, failures } = await readAll(this.#routes(), currentKey());
    if (round !== this.#round) return;
    this.failures = failures;
    if (this.needsKey) {
      [this.replies, this.#readAt] = [{}, {}];
    } else {
      this.#timer = setTimeout(() => this.poll(), this.#interval * 1000);
      this.#keep(replies);
    }
    this.#onChange();
  }

  #keep(replies) {
    for (const name of Object.keys(this.replies)) {
      if (name in this.#routes()) continue;
      delete this.replies[name];
      delete this.#readAt[name];
    }
    Object.assign(this.replies, replies);
    for (const name of Object.keys(replies)) this.#readAt[name] = now();
  }
}
