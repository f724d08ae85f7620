// One job's page.

import { get } from "./api.js";
import { h } from "./dom.js";
import { NOTHING, count, duration, fullTime, integer, number, percent, plain, relative } from "./format.js";
import {
  bucketOf,
  lossChart,
  noSteps,
  rankTimes,
  sizeChart,
  stepTimeChart,
  timeSpent,
} from "./job-charts.js";
import { logView } from "./log.js";
import { card, choice, facts, meter, pill, prose, tile, timeline, verdict, when } from "./parts.js";

const MOST_EVENTS = 500;

const isFailure = (event) =>
  event.type !== "failed" && (event.failure || /^(failure|supervisor_lost)$/.test(event.type));
export const wanted = (job) => [...new Set([job.min_workers, job.max_workers])].map(integer).join(" to ");
export const goodput = (job) => (job.time_spent.productive ? percent(job.goodput) : NOTHING);

export function whyItWaits(job, now) {
  return [
    prose(job.reason),
    job.next_attempt_at != null && [" Next attempt ", when(job.next_attempt_at, now), "."],
  ];
}

export function jobView(app, name) {
  let job, charts, chartsOf, log;
  let [events, failures, eventOffset, eventCount] = [[], [], 0, 0];
  const options = { span: "all", scale: "linear", events: "all" };
  const canvas = { pointer: {}, redraw: app.redraw };

  async function load() {
    // A name stands for its newest run, and the page stays with the run that it found first.
    const update = await get(`jobs/${job?.id ?? encodeURIComponent(name)}/updates`, { events: eventOffset });
    const news = update.events.map((event) => ({ ...event, key: eventCount++ }));
    events = [...events, ...news].slice(-MOST_EVENTS);
    failures = [...failures, ...news.filter(isFailure)].slice(-MOST_EVENTS);
    [job, eventOffset] = [update.status, update.event_offset];
    log ??= logView(app, job.id);
    await Promise.all([loadCharts(), log.load()]);
    if (update.more) app.refresh();
  }

  async function loadCharts() {
    const version = [options.span, job.state, job.step, job.world_size, eventOffset].join();
    if (version === chartsOf) return;
    const answer = await get(`view/jobs/${job.id}/charts`, { span: options.span });
    [charts, chartsOf] = [{ ...answer, buckets: answer.buckets.map(bucketOf) }, version];
  }

  function option(key, labels) {
    return choice(labels, options[key], (value) => {
      options[key] = value;
      app.refresh();
    });
  }

  function draw({ now, ray_dashboard }) {
    const data = { ...charts, failures };
    const hasSteps = charts.buckets.length > 0;
    const lossOptions = [
      option("span", { all: "Whole run", recent: "Recent" }),
      option("scale", { linear: "Linear", log: "Log" }),
    ];
    const shown = options.events === "all" ? events : failures;
    return [
      heading(job, now, ray_dashboard && charts.ray_job && `${ray_dashboard}/#/jobs/${charts.ray_job}`),
      (job.reason || job.next_attempt_at != null) &&
        h("div.banner.warn", { key: "waits" }, whyItWaits(job, now)),
      job.failure && ending(job.failure),
      tiles(job, now),
      h(
        "div.board",
        { key: "board", class: !hasSteps && "without-steps" },
        hasSteps && card("loss", "Loss", lossOptions, lossChart(data, options.scale === "log", canvas)),
        card("size", "World size", null, sizeChart(job, data, now, canvas)),
        hasSteps && card("pace", "Step time", null, stepTimeChart(data, canvas)),
        card(
          "timeline",
          "Timeline",
          failures.length > 0 && option("events", { all: "All", failures: "Failures" }),
          h("div.fills", timeline(shown, now)),
          eventCount > MOST_EVENTS &&
            h("p.dim", prose(`The newest ${MOST_EVENTS}. \`platform events\` lists all.`)),
        ),
        card("spent", "Where the time went", null, timeSpent(job)),
        card(
          "ranks",
          "Step time by rank",
          hasSteps && "compute only",
          hasSteps ? rankTimes(job, canvas) : noSteps(job),
        ),
      ),
      log.draw(),
      card("details", "Details", null, details(job)),
    ];
  }

  return { tab: "jobs", title: name, load, draw };
}

function heading(job, now, rayLink) {
  const [verb, time] = job.finished_at == null ? ["submitted", job.submitted_at] : ["ended", job.finished_at];
  return h(
    "div.heading",
    { key: "heading" },
    h("h1", job.name),
    pill(job.state),
    h("span.dim.grows", `${job.id} · ${verb} `, when(time, now)),
    rayLink && h("a", { href: rayLink, target: "_blank" }, "This job in Ray ↗"),
  );
}

function ending(failure) {
  return h(
    "div.banner.bad",
    { key: "failure" },
    verdict(failure),
    !failure.traceback.includes(failure.message.trim()) && h("p", plain(failure.message)),
    failure.traceback && h("pre", plain(failure.traceback)),
    facts({
      "Not retried": failure.why_not_retried && prose(failure.why_not_retried),
      "What to do": failure.advice && prose(failure.advice),
    }),
  );
}

function tiles(job, now) {
  const { detecting, recovering, redone } = job.time_spent;
  const left = job.state === "RUNNING" && job.total_steps && job.step_seconds;
  const [hasEnded, hasSteps] = [job.finished_at != null, job.step > 0 || job.total_steps != null];
  return h(
    "div.tiles",
    { key: "tiles" },
    hasSteps && [
      tile(
        "Step",
        [integer(job.step), job.total_steps != null && h("small", ` / ${integer(job.total_steps)}`)],
        job.total_steps > 0 && meter(job.step / job.total_steps),
      ),
      tile("Loss", number(job.loss)),
      tile(
        "Step time",
        duration(job.step_seconds),
        left ? `${duration(Math.ceil((job.total_steps - job.step) * job.step_seconds))} left` : null,
      ),
    ],
    tile(
      "Workers",
      hasEnded ? NOTHING : integer(job.world_size),
      `${hasEnded ? "wanted" : "wants"} ${wanted(job)}`,
    ),
    tile(
      "Goodput",
      goodput(job),
      `of ${duration(Object.values(job.time_spent).reduce((sum, each) => sum + each))}`,
    ),
    tile(
      "Recoveries",
      integer(job.restarts),
      job.restarts > 0 && `cost ${duration(detecting + recovering + redone)}`,
    ),
    job.checkpoint_step != null &&
      tile(
        "Checkpoint",
        [h("small", "step "), integer(job.checkpoint_step)],
        job.checkpoint_at && relative(job.checkpoint_at, now),
      ),
  );
}

function details(job) {
  const nodes = new Set(job.workers.map((worker) => worker.node));
  return facts({
    Submitted: fullTime(job.submitted_at),
    "Serves at": job.address && h("code", job.address),
    Priority: String(job.priority),
    Placement: nodes.size > 0 && `${count(job.workers.length, "worker")} on ${count(nodes.size, "node")}`,
    Metrics: Object.entries(job.metrics)
      .map(([name, value]) => `${name} ${number(value)}`)
      .join(", "),
    Checkpoints: h("code", job.checkpoint_path),
    Notices: job.notices.length > 0 && job.notices.map((notice) => h("p", prose(notice))),
  });
}
