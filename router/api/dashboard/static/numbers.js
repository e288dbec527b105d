// Sums and histograms. A histogram's counts are per bucket, and the last bucket has no upper bound.

export const sum = (items, pick = (item) => item) => items.reduce((total, item) => total + pick(item), 0);

export const meanOf = (histogram) => histogram.sum / sum(histogram.counts);

/** Interpolates within a bucket. Infinity if it lies beyond the last bound, and NaN without data. */
export function quantile(bounds, counts, share) {
  let remaining = share * sum(counts);
  for (const [index, count] of counts.entries()) {
    if (count > 0 && remaining <= count) {
      const low = bounds[index - 1] ?? 0;
      return low + ((bounds[index] ?? Infinity) - low) * (remaining / count);
    }
    remaining -= count;
  }
  return NaN;
}

/** The share that is certainly above a limit, since its whole bucket is. */
export const shareAbove = (bounds, counts, limit) =>
  sum(counts.filter((_, index) => bounds[index - 1] >= limit)) / sum(counts);
