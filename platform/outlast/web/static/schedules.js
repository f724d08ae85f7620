// The jobs that start by the clock.

import { get } from "./api.js";
import { h } from "./dom.js";
import { NOTHING, count } from "./format.js";
import { wanted } from "./job.js";
import { card, empty, jobLink, pager, pill, prose, table, when } from "./parts.js";

const PER_PAGE = 50;

function columns(now) {
  const lastRun = ({ last_run, last_run_at, note }) => [
    last_run ? [jobLink(last_run), " ", h("span.dim", when(last_run_at, now))] : !note && NOTHING,
    note && h("p.dim", prose(note)),
  ];
  return [
    [
      "Schedule",
      "name",
      (each) => [h("strong", each.name), h("p.dim", h("code", each.cron), ` ${each.timezone}`)],
    ],
    [
      "Next run",
      "state",
      (each) => (each.paused ? pill("PAUSED") : each.next_at ? when(each.next_at, now) : NOTHING),
    ],
    ["Last run", "text", lastRun],
    ["Wants", "n wide", wanted],
    ["On overlap", "n wide", (each) => each.overlap],
    ["If missed", "n wide", (each) => each.missed],
  ];
}

export function schedulesView(app) {
  let schedules;
  let skip = 0;

  function go(to) {
    skip = to;
    app.redraw();
  }

  function draw({ now }) {
    if (skip >= schedules.length) skip = 0;
    const rows = table(columns(now), schedules.slice(skip, skip + PER_PAGE), (each) => each.name);
    return [
      h("div.heading", h("h1", "Schedules")),
      schedules.length
        ? card(
            "schedules",
            count(schedules.length, "schedule"),
            pager(skip, PER_PAGE, schedules.length, go),
            rows,
          )
        : h("div.card", empty(prose("None yet. Submit a spec that has a `schedule`."))),
    ];
  }

  return {
    tab: "schedules",
    title: "Schedules",
    draw,
    load: async () => (schedules = await get("schedules")),
  };
}
