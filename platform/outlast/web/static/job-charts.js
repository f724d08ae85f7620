// The cards that draw one job.

import { band, chart, line, linear, logarithmic, rules, times } from "./charts.js";
import { h } from "./dom.js";
import { brief, clock, count, duration, integer, number, percent, tickTime, words } from "./format.js";
import { empty, meter, nodeLink } from "./parts.js";

const LISTED_RANKS = 8;
const SLOW_RATIO = 1.25;
const USES = {
  productive: "Steps that counted",
  queued: "Waiting for workers",
  starting: "Until the first step",
  detecting: "From a failure until it was noticed",
  recovering: "From then until the next step",
  redone: "Steps that had to run again",
  checkpoint_stall: "Training held up by a checkpoint",
};

/** In the order of `history.Bucket`. */
export function bucketOf([
  first,
  last,
  reported,
  notFinite,
  loss,
  lowest,
  highest,
  seconds,
  mostSeconds,
  endedAt,
]) {
  return {
    first,
    last,
    at: (first + last) / 2,
    reported,
    notFinite,
    loss,
    lowest,
    highest,
    seconds,
    mostSeconds,
    endedAt,
  };
}

const nearest = (items, at) =>
  items.reduce((best, each) => (Math.abs(each.at - at) < Math.abs(best.at - at) ? each : best));
const swatch = (kind, text) => h("span.swatch", { class: kind }, text);

export function noSteps(job) {
  if (job.finished_at == null && job.state !== "RUNNING") return empty("No step has been reported yet.");
  return empty("No steps were reported. A script reports them by using ", h("code", "run.steps()"), ".");
}

function byStep(label, { buckets, failures }, y, yLabel, shapes, describe, canvas) {
  const x = linear(buckets[0].first, buckets.at(-1).last, { whole: true });
  // A failure is drawn at the last step before it that still counts.
  const struck = failures
    .map(({ time }) => buckets.findLast((bucket) => bucket.endedAt <= time))
    .filter(Boolean);
  return chart({
    ...canvas,
    label,
    x,
    y,
    yLabel,
    xLabel: brief,
    shapes: [
      rules(
        x,
        struck.map((bucket) => bucket.last),
        "failure",
      ),
      shapes(x),
    ],
    describe(at) {
      const bucket = nearest(buckets, at);
      const [first, last] = [bucket.first, bucket.last].map(integer);
      return {
        at: bucket.at,
        lines: [first === last ? `Step ${first}` : `Steps ${first}–${last}`, ...describe(bucket)],
      };
    },
  });
}

export function lossChart(data, isLogarithmic, canvas) {
  const { buckets } = data;
  const values = buckets.flatMap((bucket) => (bucket.loss == null ? [] : [bucket.lowest, bucket.highest]));
  if (!values.length) return empty("No reported loss was a finite number.");
  const positive = values.filter((value) => value > 0);
  const y =
    isLogarithmic && positive.length
      ? logarithmic(Math.min(...positive), Math.max(...positive))
      : linear(Math.min(...values), Math.max(...values), { widen: true });
  const broken = buckets.filter((bucket) => bucket.notFinite).map((bucket) => bucket.at);
  const shapes = (x) => [
    rules(x, broken, "not-finite"),
    band(
      x,
      y,
      buckets.map((bucket) => [bucket.at, bucket.lowest, bucket.highest]),
    ),
    line(
      x,
      y,
      buckets.map((bucket) => [bucket.at, bucket.loss]),
    ),
  ];
  const describe = ({ loss, lowest, highest, notFinite }) => [
    loss != null && `Loss ${number(loss)}`,
    lowest !== highest && `From ${number(lowest)} to ${number(highest)}`,
    notFinite > 0 && `NaN or infinite in ${count(notFinite, "step")}`,
  ];
  const [, from, to] = data.rollbacks.at(-1) ?? [];
  return [
    byStep("Loss by step", data, y, (tick) => number(tick, 7), shapes, describe, canvas),
    h(
      "div.legend",
      buckets.some((bucket) => bucket.reported > 1) && swatch("range", "lowest to highest"),
      data.failures.length > 0 && swatch("failure", "failure"),
      broken.length > 0 && swatch("not-finite", "NaN or infinite"),
      from != null && h("span", `Last rolled back from step ${integer(from)} to ${integer(to)}`),
    ),
  ];
}

export function stepTimeChart(data, canvas) {
  const { buckets } = data;
  const y = linear(0, Math.max(...buckets.map((bucket) => bucket.mostSeconds)), { widen: true });
  const shapes = (x) => [
    band(
      x,
      y,
      buckets.map((bucket) => [bucket.at, bucket.seconds, bucket.mostSeconds]),
    ),
    line(
      x,
      y,
      buckets.map((bucket) => [bucket.at, bucket.seconds]),
    ),
  ];
  const describe = (bucket) => [
    duration(bucket.seconds),
    bucket.reported > 1 && `At most ${duration(bucket.mostSeconds)}`,
  ];
  const yLabel = (tick) => (tick < 60 ? duration(tick) : `${brief(tick)} s`);
  return byStep("Step time by step", data, y, yLabel, shapes, describe, canvas);
}

export function sizeChart(job, { sizes, failures }, now, canvas) {
  if (!sizes.length) return empty("No workers are on record.");
  const end = Math.max(job.finished_at ?? now, sizes.at(-1)[0]);
  const x = times(Math.min(job.started_at, sizes[0][0]), end);
  const y = linear(0, Math.max(...sizes.map(([, workers]) => workers)), { whole: true, widen: true });
  const corners = [[x.low, 0], ...sizes].flatMap(([since, workers], index) => [
    [since, workers],
    [sizes[index]?.[0] ?? end, workers],
  ]);
  const isNear = (at) => (failure) => Math.abs(x.share(failure.time) - x.share(at)) < 0.015;
  return chart({
    ...canvas,
    label: "World size over time",
    x,
    y,
    xLabel: (tick) => tickTime(tick, x.high - x.low),
    yLabel: integer,
    shapes: [
      band(
        x,
        y,
        corners.map(([at, workers]) => [at, 0, workers]),
      ),
      line(x, y, corners),
      rules(
        x,
        failures.map(({ time }) => time),
        "failure",
      ),
    ],
    describe: (at) => ({
      at,
      lines: [
        clock(at, now),
        count(sizes.findLast(([since]) => since <= at)?.[1] ?? 0, "worker"),
        ...failures
          .filter(isNear(at))
          .slice(-3)
          .map((event) => `Failure: ${words(event.failure?.kind ?? event.type)}`),
      ],
    }),
  });
}

export function rankTimes(job, canvas) {
  const ranks = job.rank_step_seconds.map((seconds, at) => ({ at, seconds: seconds ?? 0 }));
  if (!ranks.length) return noSteps(job);
  const slowestFirst = ranks.toSorted((one, other) => other.seconds - one.seconds);
  const [most, median] = [slowestFirst[0].seconds, slowestFirst[Math.floor(ranks.length / 2)].seconds];
  const nodes = new Map(job.workers.map((worker) => [worker.rank, worker.node]));
  const row = ({ at, seconds }) =>
    h(
      "div.bar",
      { class: seconds > SLOW_RATIO * median && "warn" },
      h("span", `rank ${at} `, nodes.has(at) && nodeLink(nodes.get(at))),
      meter(seconds / (most || 1)),
      h("span.n", duration(seconds)),
    );
  if (ranks.length <= LISTED_RANKS) return h("div.bars", ranks.map(row));
  const [x, y] = [linear(0, ranks.length, { whole: true }), linear(0, most, { widen: true })];
  const columns = ranks.flatMap(({ at, seconds }) => [
    [at, 0, seconds],
    [at + 1, 0, seconds],
  ]);
  const describe = (place) => {
    const { at, seconds } = nearest(ranks, place - 0.5);
    return { at: at + 0.5, lines: [`Rank ${at}`, duration(seconds)] };
  };
  const shapes = band(x, y, columns);
  return [
    chart({
      ...canvas,
      label: "Compute time by rank",
      x,
      y,
      xLabel: integer,
      yLabel: duration,
      shapes,
      describe,
    }),
    h("p.dim", `The median is ${duration(median)}. The slowest:`),
    h("div.bars", slowestFirst.slice(0, 3).map(row)),
  ];
}

export function timeSpent(job) {
  const uses = Object.entries(job.time_spent).filter(([, seconds]) => seconds >= 0.0005);
  const total = uses.reduce((sum, [, seconds]) => sum + seconds, 0);
  const row = ([use, seconds]) =>
    h(
      "div.use",
      { title: USES[use] },
      swatch(use, words(use)),
      h("span.n", duration(seconds)),
      h("span.n.dim", percent(seconds / total)),
    );
  return [
    h(
      "div.stack",
      uses.map(([use, seconds]) => h("div", { class: use, style: `flex-grow: ${(100 * seconds) / total}` })),
    ),
    h("div.uses", uses.map(row)),
  ];
}
