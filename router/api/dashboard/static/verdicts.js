// How the verdicts of /admin/cache are shown, from the most pressing to the least.

const VERDICTS = {
  evicts_before_reuse: {
    tone: "warn",
    headline: "Yes: a larger one would hit more",
    short: "evicts before reuse",
  },
  rarely_reused: { tone: "idle", headline: "No: little is ever reused", short: "rarely reused" },
  evicts_finished: { tone: "good", headline: "No: it is large enough", short: "large enough" },
  no_events: { tone: "warn", headline: "Cannot tell: no KV events", short: "no events" },
  too_little_data: { tone: "idle", headline: "Too early to tell", short: "too little data" },
};

const urgency = ({ verdict }) => Object.keys(VERDICTS).indexOf(verdict.code);

export const verdictOf = ({ verdict }) => ({ ...VERDICTS[verdict.code], ...verdict });

export const mostPressing = (tiers) => [...tiers].sort((a, b) => urgency(a) - urgency(b))[0];
