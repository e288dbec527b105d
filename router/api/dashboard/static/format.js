// Figures in words. One that is unknown, such as 0 / 0, is a dash.

export const UNKNOWN = "–";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const ROUNDED = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

const ifKnown = (format) => (value) => (Number.isFinite(value) ? format(value) : UNKNOWN);

export const whole = ifKnown(WHOLE.format);
export const compact = ifKnown(COMPACT.format);
export const rounded = ifKnown(ROUNDED.format);

export const percent = ifKnown((share) => {
  if (share > 0 && share < 0.005) return "<1%";
  return share < 1 && share >= 0.995 ? ">99%" : `${Math.round(share * 100)}%`;
});

export const duration = ifKnown((seconds) => {
  const size = Math.abs(seconds);
  if (size > 0 && size < 0.00005) return "<0.1 ms";
  if (size < 0.00995) return `${Number((seconds * 1000).toFixed(1))} ms`;
  if (size < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  return size < 120 ? `${rounded(seconds)} s` : span(seconds);
});

/** A coarse length of time. */
export function span(seconds) {
  if (seconds < 89.5) return `${Math.round(seconds)} s`;
  if (seconds < 3570) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800
    ? `${Number((seconds / 3600).toFixed(1))} h`
    : `${Math.round(seconds / 86_400)} days`;
}

export const clock = (unixSeconds) => new Date(unixSeconds * 1000).toLocaleTimeString("en-GB");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** The first few names, and how many more there are. */
export function some(names, limit = 3) {
  const shown = names.slice(0, limit).join(", ");
  return names.length > limit ? `${shown} and ${whole(names.length - limit)} more` : shown;
}

/** `{lost: 2, filled: 0}` gives "2 lost". */
export const tally = (counts) =>
  Object.entries(counts)
    .filter(([, count]) => count > 0)
    .sort(([, a], [, b]) => b - a)
    .map(([name, count]) => `${whole(count)} ${name}`)
    .join(", ");
