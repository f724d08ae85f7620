// Pieces that several views use.

import { h } from "./dom.js";
import { clock, fullTime, integer, plain, relative, shortNode, words } from "./format.js";

const TONES = {
  good: ["RUNNING", "HEALTHY", "pass", "passed", "recovered", "succeeded", "straggler_recovered"],
  done: ["SUCCEEDED"],
  bad: ["FAILED", "LOST", "QUARANTINED", "fail", "application", "failure", "failed", "supervisor_lost"],
  warn: ["RECOVERING", "WAITING_TO_RETRY", "CORDONED", "DRAINING", "warn", "infrastructure", "ambiguous"],
  busy: ["STARTING", "CHECKING", "started", "resized"],
};
TONES.warn.push("straggler", "slot_lost", "checkpoint_failed", "checkpoint_warning", "waiting", "preempted");
TONES.warn.push("yielded", "timed_out", "webhook_failed", "signal", "PAUSED");

export const tone = (name) => Object.keys(TONES).find((each) => TONES[each].includes(name)) ?? "quiet";
export const pill = (name) => h("span.pill", { class: tone(name) }, words(name));
export const empty = (...text) => h("p.empty", text);
export const jobLink = (id, text = id) => h("a", { href: `#/jobs/${encodeURIComponent(id)}` }, text);
export const nodeLink = (id, text = shortNode(id)) =>
  h("a", { href: `#/fleet/${encodeURIComponent(id)}` }, text);
export const when = (time, now) => h("time", { title: fullTime(time) }, relative(time, now));
export const meter = (share) => h("div.meter", h("div", { style: `width: ${100 * Math.min(1, share)}%` }));

/** The platform's messages put commands between backticks. */
export const prose = (text) =>
  plain(text)
    .split(/`([^`\n]+)`/)
    .map((part, at) => (at % 2 ? h("code", part) : part));

export function card(name, title, aside, ...body) {
  const heading = h("header", h("h2", title), h("div.aside", aside));
  return h("section.card", { key: name, class: name, "aria-label": title }, heading, body);
}

/** Each column is [title, class, row => cell]. The class `n` is for numbers, and `wide` needs a wide window. */
export function table(columns, rows, keyOf) {
  const cells = (row) => columns.map(([, kind, cell]) => h("td", { class: kind }, cell(row)));
  return h(
    "div.scrolls",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          columns.map(([title, kind]) => h("th", { class: kind, scope: "col" }, title)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
      ),
    ),
  );
}

export function pager(skip, perPage, total, go) {
  if (total <= perPage && !skip) return null;
  const last = Math.min(total, skip + perPage);
  return h(
    "div.pager",
    h("span", `${integer(skip + 1)}–${integer(last)} of ${integer(total)}`),
    h("button", { disabled: !skip, onclick: () => go(Math.max(0, skip - perPage)) }, "Previous"),
    h("button", { disabled: last === total, onclick: () => go(skip + perPage) }, "Next"),
  );
}

export function choice(labels, chosen, choose) {
  const button = ([value, label]) =>
    h("button", { "aria-pressed": String(value === chosen), onclick: () => choose(value) }, label);
  return h("div.choice", Object.entries(labels).map(button));
}

export function searchBox(label, changed) {
  const oninput = (event) => changed(event.target.value);
  return h("input", { type: "search", placeholder: label, "aria-label": label, maxlength: 200, oninput });
}

export function tile(label, value, ...notes) {
  return h("div.tile", { key: label }, h("div.label", label), h("div.value", value), h("div.note", notes));
}

export function facts(named) {
  const given = Object.entries(named).filter(([, value]) => value);
  return h(
    "dl.facts",
    given.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

export function verdict(failure) {
  return h(
    "div.verdict",
    pill(failure.class),
    h("strong", words(failure.kind)),
    failure.rank != null && h("span", `rank ${failure.rank}`),
    failure.node && h("span", "node ", nodeLink(failure.node)),
  );
}

/** Newest first. Each event needs a `key`. */
export function timeline(events, now) {
  const entry = ({ key, time, type, message, failure }) => {
    const [headline, ...rest] = (failure?.message ?? message).split("\n");
    const more = [rest.join("\n"), failure?.traceback].filter(Boolean).join("\n\n");
    return h(
      "li",
      { key, class: tone(failure ? "failure" : type) },
      h("div.when", h("time", { title: fullTime(time) }, clock(time, now)), h("span", words(type))),
      failure && verdict(failure),
      h("p", prose(headline)),
      failure?.advice && h("p.advice", prose(failure.advice)),
      more && h("details", h("summary", "Details"), h("pre", plain(more))),
    );
  };
  return h("ol.events", { tabindex: 0 }, events.map(entry).reverse());
}
