// Line charts. The lines are an SVG stretched over its box and the labels are HTML, so nothing is measured.

import { h } from "./dom.js";

const SIDE = 1000;
const LARGEST = 1e300; // The distance between two larger numbers may overflow.
const TIME_STEPS = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400,
];

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
}

function multiples(step, low, high, offset = 0) {
  const first = Math.ceil((low + offset) / step - 1e-9);
  const many = Math.floor((high + offset) / step + 1e-9) - first + 1;
  return Array.from({ length: many }, (_, index) => (first + index) * step - offset);
}

function scale(low, high, ticks, transform = (value) => value) {
  const [from, to] = [transform(low), transform(high)];
  const share = (value) => Math.max(0, Math.min(1, (transform(value) - from) / (to - from) || 0));
  return { low, high, ticks, share };
}

/** With `widen`, the ends move out to round numbers. */
export function linear(low, high, { whole = false, widen = false } = {}) {
  [low, high] = [low, high].map((end) => Math.max(-LARGEST, Math.min(LARGEST, end)));
  if (high - low <= Math.abs(high) * 1e-6 + 1 / LARGEST) high = low + (whole ? 1 : Math.abs(low) / 10 + 1e-3);
  const step = Math.max(whole ? 1 : 0, roundStep((high - low) / 5));
  if (widen) [low, high] = [Math.floor(low / step) * step, Math.ceil(high / step) * step];
  return scale(low, high, multiples(step, low, high));
}

export function logarithmic(low, high) {
  [low, high] = [Math.max(low, 1 / LARGEST) / 1.05, Math.min(high, LARGEST) * 1.05];
  const decades = linear(Math.log10(low), Math.log10(high), { whole: true }).ticks.map(
    (power) => 10 ** power,
  );
  const between = [decades[0] / 10, ...decades].flatMap((decade) => [decade, 2 * decade, 5 * decade]);
  const ticks = high / low > 200 ? decades : high / low > 8 ? between : linear(low, high).ticks;
  return scale(
    low,
    high,
    ticks.filter((tick) => low <= tick && tick <= high),
    Math.log10,
  );
}

export function times(start, end) {
  end = Math.max(end, start + 1);
  const rough = (end - start) / 4;
  const step = TIME_STEPS.find((each) => each >= rough) ?? 86400 * Math.ceil(rough / 86400);
  return scale(start, end, multiples(step, start, end, -60 * new Date(1000 * end).getTimezoneOffset()));
}

const place =
  (x, y) =>
  ([at, value]) =>
    `${(SIDE * x.share(at)).toFixed(1)},${(SIDE * (1 - y.share(value))).toFixed(1)}`;

/** Through points [x, y], with a gap wherever y is null. A point on its own is a dot. */
export function line(x, y, points) {
  const part = (point, index) => {
    if (point[1] == null) return "";
    return points[index - 1]?.[1] == null ? `M${place(x, y)(point)}h0` : `L${place(x, y)(point)}`;
  };
  return h("path.line", { d: points.map(part).join("") });
}

/** The area between the low and high of points [x, low, high]. Its outline keeps a thin spike visible. */
export function band(x, y, points) {
  const known = points.filter(([, low]) => low != null);
  const outline = [...known.map(([at, , high]) => [at, high]), ...known.reverse()];
  return known.length > 0 && h("path.band", { d: `M${outline.map(place(x, y)).join("L")}Z` });
}

/** A vertical rule at each of these x. */
export function rules(x, places, kind) {
  const distinct = new Set(places.map((at) => (SIDE * x.share(at)).toFixed(0)));
  return (
    distinct.size > 0 &&
    h("path.rule", { class: kind, d: [...distinct].map((at) => `M${at},0V${SIDE}`).join("") })
  );
}

/** `describe(x)` gives {at, lines} for the place under the pointer, which `pointer` remembers between drawings. */
export function chart({ label, x, y, xLabel, yLabel, shapes, describe, pointer, redraw }) {
  const across = (at) => `left: ${100 * x.share(at)}%`;
  const point = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    pointer[label] = event.type === "pointerleave" ? null : (event.clientX - box.left) / box.width;
    redraw();
  };
  const under = pointer[label] != null && describe(x.low + pointer[label] * (x.high - x.low));
  return h(
    "div.chart",
    h(
      "div.plot",
      { role: "img", "aria-label": label, onpointermove: point, onpointerleave: point },
      h(
        "div",
        y.ticks.map((tick) =>
          h("div.y", { style: `bottom: ${100 * y.share(tick)}%` }, h("span", yLabel(tick))),
        ),
      ),
      h(
        "div",
        x.ticks.map((tick) => h("div.x", { style: across(tick) }, xLabel(tick))),
      ),
      h("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" }, shapes),
      under &&
        h(
          "div.cursor",
          { style: across(under.at), class: x.share(under.at) > 0.5 && "flipped" },
          h(
            "div.tip",
            under.lines.filter(Boolean).map((text) => h("div", text)),
          ),
        ),
    ),
  );
}
