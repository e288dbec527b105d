// Is routing finding the cache? It is if it hears every worker's events, and hits come as it predicts.

import { hasWarning } from "./findings.js";
import { counted, percent, some } from "./format.js";
import { answer, figure } from "./parts.js";

const BLIND_POLICIES = new Set(["round_robin", "least_loaded"]);
const ENOUGH_TOKENS = 2000;
const TOLERATED_ERROR = 0.2;
const NEGLIGIBLE_HITS = 0.01;
const DOCTOR = "Run `kvrouter doctor`.";

const saying = (tone) => (headline, text) => ({ tone, headline, text });
const [good, warn, idle] = ["good", "warn", "idle"].map(saying);

export function routingAnswer({ fleet, period }) {
  const { prompt, cached, predicted } = period.tokens;
  const figures = [
    figure("Predicted hits", percent(predicted / prompt), ["gain", predicted / prompt]),
    figure("Delivered hits", percent(cached / prompt), ["hit", cached / prompt]),
  ];
  return answer(judgeFleet(fleet) ?? judgeHits(period), prompt ? figures : []);
}

function judgeFleet({ policy, workers }) {
  const warnedOf = (...reasons) => workers.filter((each) => hasWarning(each, ...reasons)).map(({ id }) => id);
  const unheard = warnedOf("no_events", "events_unreachable", "no_match");
  const astray = warnedOf("hits_mispredicted");
  if (BLIND_POLICIES.has(policy)) {
    return warn("No: it does not look", `The policy ${policy} ignores the caches. Use --policy kv_aware.`);
  }
  if (unheard.length) {
    const headline = `It is guessing on ${counted(unheard.length, "worker")}`;
    return warn(headline, `No usable KV events come from ${some(unheard)}.`);
  }
  return astray.length ? warn("Not reliably", `Hits on ${some(astray)} are mispredicted. ${DOCTOR}`) : null;
}

function judgeHits({ tokens: { prompt, cached, predicted }, served, label }) {
  if (served && !prompt) {
    const flags = "vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report.";
    const streams = "A stream must ask for `stream_options.include_usage`.";
    return idle("Cannot tell", `No reply reported its cached tokens ${label}. ${flags} ${streams}`);
  }
  if (prompt < ENOUGH_TOKENS) {
    return idle("Too early to tell", `The workers were sent ${counted(prompt, "token")} ${label}.`);
  }
  if (Math.abs(cached - predicted) > TOLERATED_ERROR * prompt) {
    return warn("Not reliably", `The hits ${label} are not those predicted. ${DOCTOR}`);
  }
  if (cached < NEGLIGIBLE_HITS * prompt) {
    return idle("There is nothing to find", `Hardly any prompt was in a cache ${label}.`);
  }
  const share = percent(cached / prompt);
  return good("Yes: hits come as predicted", `${share} of prompt tokens came from a cache ${label}.`);
}
