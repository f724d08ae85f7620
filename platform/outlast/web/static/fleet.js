// The fleet, and one node of it.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, integer, number, shortNode, words } from "./format.js";
import {
  card,
  choice,
  empty,
  facts,
  nodeLink,
  pager,
  pill,
  prose,
  searchBox,
  table,
  tile,
  timeline,
  tone,
  when,
} from "./parts.js";

const PER_PAGE = 50;
const WORST_FIRST = ["QUARANTINED", "DRAINING", "CORDONED", "LOST", "CHECKING", "HEALTHY"];
const COLUMNS = [
  [
    "Node",
    "name",
    (node) => nodeLink(node.id, [h("strong", node.name), h("span.dim", ` ${shortNode(node.id)}`)]),
  ],
  ["State", "state", (node) => pill(node.state)],
  ["Why", "text", (node) => prose(node.reason)],
  ["Workers", "n wide", (node) => integer(node.workers)],
  ["CPUs in use", "n wide", (node) => `${number(node.cpus_in_use)} / ${number(node.cpus)}`],
  ["GPUs", "n wide", (node) => number(node.gpus)],
  ["Address", "n wide", (node) => node.address],
];

function square(node) {
  const title = `${node.name}: ${words(node.state)}, ${count(node.workers, "worker")}. ${node.reason}`;
  const kind = `${tone(node.state)} ${node.state === "HEALTHY" && !node.workers ? "idle" : words(node.state)}`;
  // The table reaches the same links, without a thousand stops of the Tab key.
  return h("a", {
    key: node.id,
    href: `#/fleet/${encodeURIComponent(node.id)}`,
    class: kind,
    title,
    tabindex: -1,
  });
}

export function fleetView(app) {
  let nodes;
  let query = { text: "", state: "all", skip: 0 };

  function ask(change) {
    query = { ...query, skip: 0, ...change };
    app.redraw();
  }

  function draw() {
    const text = query.text.trim().toLowerCase();
    const matches = (node) =>
      ["all", node.state].includes(query.state) &&
      [node.name, node.id, node.address, node.reason].some((field) => field.toLowerCase().includes(text));
    const found = WORST_FIRST.flatMap((state) =>
      nodes.filter((node) => node.state === state && matches(node)),
    );
    const skip = query.skip < found.length ? query.skip : 0;
    const labels = { all: "All" };
    for (const state of WORST_FIRST) {
      const many = nodes.filter((node) => node.state === state).length;
      if (many || state === query.state) labels[state] = `${integer(many)} ${words(state)}`;
    }
    const key = {
      good: "working",
      "good idle": "idle",
      busy: "checking",
      warn: "cordoned or draining",
      bad: "quarantined",
      quiet: "lost",
    };
    const legend = h(
      "div.legend",
      Object.entries(key).map(([kind, label]) => h("span.swatch", { class: kind }, label)),
    );
    return [
      h(
        "div.heading",
        h("h1.grows", "Fleet"),
        searchBox("Find by name, id or reason", (text) => ask({ text })),
      ),
      card(
        "map",
        count(nodes.length, "node"),
        legend,
        h("div.squares", { class: nodes.length <= 128 && "few" }, nodes.map(square)),
      ),
      card(
        "nodes",
        "Nodes",
        [
          choice(labels, query.state, (state) => ask({ state })),
          pager(skip, PER_PAGE, found.length, (skip) => ask({ skip })),
        ],
        found.length
          ? table(COLUMNS, found.slice(skip, skip + PER_PAGE), (node) => node.id)
          : empty("No nodes to show."),
      ),
    ];
  }

  return { tab: "fleet", title: "Fleet", draw, load: async () => (nodes = await get("nodes")) };
}

export function nodeView(app, id) {
  let node;
  const checkColumns = [
    ["Check", "name", (check) => words(check.name)],
    ["Result", "state", (check) => pill(check.status)],
    ["Finding", "text", (check) => [prose(check.message), check.fix && h("p.dim", prose(check.fix))]],
  ];

  function draw({ now, ray_dashboard }) {
    const checks = (list) => table(checkColumns, list, (check) => check.name);
    const events = node.events.map((event) => ({ ...event, key: `${event.time} ${event.type}` }));
    return [
      h(
        "div.heading",
        h("h1", node.name),
        pill(node.state),
        h("span.dim.grows", `${shortNode(node.id)} · ${node.address}`),
        ray_dashboard &&
          h(
            "a",
            { href: `${ray_dashboard}/#/cluster/nodes/${node.id}`, target: "_blank" },
            "This node in Ray ↗",
          ),
      ),
      node.reason && h("div.banner", { key: "reason", class: tone(node.state) }, prose(node.reason)),
      h(
        "div.tiles",
        tile("Workers", integer(node.workers)),
        tile("CPUs in use", [number(node.cpus_in_use), h("small", ` / ${number(node.cpus)}`)]),
        tile("GPUs", number(node.gpus)),
      ),
      card(
        "checks",
        "Last check",
        node.checks.length > 0 && when(node.checked_at, now),
        node.checks.length ? checks(node.checks) : empty("It has not been checked."),
      ),
      events.length > 0 && card("history", "Timeline", null, timeline(events, now)),
      node.audit.length > 0 && card("audit", "Host settings", null, checks(node.audit)),
      card(
        "details",
        "Details",
        null,
        facts({ Id: h("code", node.id), Hardware: node.hardware, ...node.software }),
      ),
    ];
  }

  return {
    tab: "fleet",
    title: "Node",
    draw,
    load: async () => (node = await get(`nodes/${encodeURIComponent(id)}`)),
  };
}
