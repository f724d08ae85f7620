// The lists of jobs: running, waiting and finished.

import { get } from "./api.js";
import { h } from "./dom.js";
import { NOTHING, count, integer, number, plain, words } from "./format.js";
import { goodput, wanted, whyItWaits } from "./job.js";
import { card, empty, jobLink, meter, pager, pill, searchBox, table, tile, when } from "./parts.js";

function progress(job) {
  if (!job.total_steps) return job.step ? integer(job.step) : NOTHING;
  return [`${integer(job.step)} / ${integer(job.total_steps)}`, meter(job.step / job.total_steps)];
}

function outcome({ failure }) {
  return (
    failure && h("div.clipped", h("strong", words(failure.kind)), " ", plain(failure.message.slice(0, 300)))
  );
}

function columns(now) {
  const first = [
    [
      "Job",
      "name",
      (job) => jobLink(job.id, [h("strong", job.name), h("span.dim", job.id.slice(job.name.length))]),
    ],
    ["State", "state", (job) => pill(job.state)],
  ];
  const figures = [
    ["Step", "n steps", progress],
    ["Loss", "n wide", (job) => number(job.loss)],
    ["Recoveries", "n wide", (job) => integer(job.restarts)],
    ["Goodput", "n wide", goodput],
  ];
  return {
    running: [
      ...first,
      ["Workers", "wide", (job) => [integer(job.world_size), h("span.dim", ` · wants ${wanted(job)}`)]],
      ...figures,
      ["Started", "n wide", (job) => when(job.started_at ?? now, now)],
    ],
    waiting: [
      ...first,
      ["Why it waits", "text", (job) => whyItWaits(job, now)],
      ["Place", "n wide", (job) => job.queue_position ?? NOTHING],
      ["Wants", "n wide", wanted],
      ["Priority", "n wide", (job) => job.priority],
      ["Submitted", "n wide", (job) => when(job.submitted_at, now)],
    ],
    finished: [
      ...first,
      ["Cause", "text wide", outcome],
      ...figures,
      ["Ended", "n wide", (job) => when(job.finished_at, now)],
    ],
  };
}

function tiles({ jobs, nodes }) {
  const sum = (counts, ...states) => states.reduce((total, state) => total + (counts[state] ?? 0), 0);
  const note = (many, text) => many > 0 && `${integer(many)} ${text}`;
  return h(
    "div.tiles",
    tile(
      "Running",
      integer(sum(jobs, "RUNNING", "STARTING", "RECOVERING")),
      note(jobs.RECOVERING, "recovering"),
    ),
    tile(
      "Waiting",
      integer(sum(jobs, "QUEUED", "WAITING_TO_RETRY")),
      note(jobs.WAITING_TO_RETRY, "to retry"),
    ),
    tile("Healthy nodes", integer(sum(nodes, "HEALTHY")), note(nodes.CHECKING, "being checked")),
    tile(
      "Nodes out of service",
      integer(sum(nodes, "CORDONED", "DRAINING", "QUARANTINED")),
      note(nodes.LOST, "lost"),
    ),
  );
}

export function jobsView(app) {
  const FIRST_PAGES = { running: 0, waiting: 0, finished: 0 };
  let query = { search: "", ...FIRST_PAGES };
  let lists;

  function ask(change) {
    query = { ...query, ...change };
    app.refresh();
  }

  function draw(summary) {
    const drawList = ([name, columnsOfList]) => {
      const { jobs, skip, total } = lists[name];
      const pages = pager(skip, lists.per_page, total, (to) => ask({ [name]: to }));
      const title = name[0].toUpperCase() + name.slice(1);
      return (
        total > 0 &&
        card(
          name,
          title,
          pages ?? count(total, "job"),
          table(columnsOfList, jobs, (job) => job.id),
        )
      );
    };
    const cards = Object.entries(columns(summary.now)).map(drawList).filter(Boolean);
    const none = query.search
      ? "No job's name or id holds that."
      : ["No jobs yet. Start one with ", h("code", "platform submit job.yaml"), "."];
    return [
      h(
        "div.heading",
        h("h1.grows", "Jobs"),
        searchBox("Find by name or id", (search) => ask({ search, ...FIRST_PAGES })),
      ),
      tiles(summary),
      cards.length ? cards : h("div.card", empty(none)),
    ];
  }

  return { tab: "jobs", title: "Jobs", draw, load: async () => (lists = await get("view/jobs", query)) };
}
