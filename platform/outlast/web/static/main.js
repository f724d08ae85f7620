// Signing in, choosing the view, and keeping it current.
// A view has a `tab`, a `title`, `load()` to fetch what it shows, and `draw(summary)`.

import { Refusal, get, signIn, signOut } from "./api.js";
import { h, patch } from "./dom.js";
import { fleetView, nodeView } from "./fleet.js";
import { clock } from "./format.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { empty, prose } from "./parts.js";
import { schedulesView } from "./schedules.js";

const REFRESH_MS = 1000;
const LATE_MS = 3000; // While a controller restarts, its port takes requests and leaves them waiting.
const TABS = { jobs: "Jobs", schedules: "Schedules", fleet: "Fleet" };
const VIEWS = new Map([
  ["jobs", [jobsView, jobView]],
  ["schedules", [schedulesView]],
  ["fleet", [fleetView, nodeView]],
]);

const app = { refresh, redraw };
let view, summary, trouble, signInTrouble;
let [isSignedOut, isLoading, isStale] = [false, false, false];
let timer, frame;

async function route() {
  const [path, query] = location.hash.slice(1).split("?");
  const ticket = new URLSearchParams(query).get("ticket");
  if (ticket) {
    history.replaceState(null, "", `#${path}`);
    await enter(ticket, "That link has been used, or is over ten minutes old.");
  }
  const [, tab, key] = path.split("/");
  const [list, one] = VIEWS.get(tab) ?? VIEWS.get("jobs");
  view = { ...(key && one ? one(app, key) : list(app)), path };
  document.title = `${view.title} · Outlast`;
  scrollTo(0, 0);
  refresh();
}

async function enter(credential, ifRefused) {
  try {
    await signIn(credential);
    [isSignedOut, signInTrouble] = [false, null];
  } catch (error) {
    signInTrouble = error.status === 401 ? ifRefused : "The controller does not answer.";
  }
}

/** One round of requests at a time, and none while nobody is looking. */
async function refresh() {
  clearTimeout(timer);
  redraw();
  isStale = isLoading;
  if (isLoading || isSignedOut || !view || (document.hidden && view.isLoaded)) return;
  const loading = view;
  isLoading = true;
  const late = setTimeout(() => setTrouble(true), LATE_MS);
  const answers = await Promise.allSettled([get("view/summary"), loading.load()]);
  clearTimeout(late);
  const error = answers.find((answer) => answer.status === "rejected")?.reason;
  const isRefusal = error instanceof Refusal && error.status < 500;
  summary = answers[0].value ?? summary;
  loading.isLoaded ||= !error;
  loading.refusal = isRefusal ? error.message : null;
  isSignedOut ||= error?.status === 401 && loading === view; // Or else a link has signed in meanwhile.
  if (!error) signInTrouble = null;
  isLoading = false;
  setTrouble(error && !isRefusal);
  timer = setTimeout(refresh, isStale ? 0 : REFRESH_MS);
}

function setTrouble(isCutOff) {
  trouble = isCutOff ? (trouble ?? { since: summary?.now }) : null;
  redraw();
}

function redraw() {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    patch(document.getElementById("app"), isSignedOut ? [signInForm()] : [bar(), content()]);
  });
}

function leave() {
  signOut();
  [isSignedOut, signInTrouble] = [true, null];
  route();
}

function bar() {
  const tab = ([name, label]) =>
    h("a", { href: `#/${name}`, "aria-current": view?.tab === name && "page" }, label);
  return h(
    "header.top",
    h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "" }), h("span", "Outlast")),
    h("nav.grows", Object.entries(TABS).map(tab)),
    h(
      "span.swatch.pulse",
      { class: trouble ? "warn" : "good", role: "status" },
      trouble ? "Reconnecting" : "Live",
    ),
    summary?.ray_dashboard && h("a", { href: summary.ray_dashboard, target: "_blank" }, "Ray ↗"),
    h("button", { key: "leave", onclick: leave }, "Sign out"),
  );
}

function content() {
  const shownAt = trouble?.since
    ? ` This is how things stood at ${clock(trouble.since, trouble.since)}.`
    : "";
  const notice = `The controller does not answer.${shownAt} If the cluster has stopped, run \`platform dashboard\` again.`;
  return h(
    "main",
    { key: `view ${view?.path}` },
    trouble && h("div.banner.warn", { key: "trouble" }, prose(notice)),
    view?.refusal ? h("div.card", empty(prose(view.refusal))) : view?.isLoaded && view.draw(summary),
  );
}

function signInForm() {
  async function onsubmit(event) {
    event.preventDefault();
    const token = event.target.elements.token.value.trim();
    event.target.reset();
    await enter(token, "That is not this cluster's token.");
    refresh();
  }
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("div.brand", h("img", { src: "static/icon.svg", alt: "" }), h("h1", "Sign in to Outlast")),
    signInTrouble && h("div.banner.bad", { key: "trouble", role: "alert" }, signInTrouble),
    h(
      "p",
      prose("Run `platform dashboard` for a link, or paste the cluster's token. The token is not stored."),
    ),
    h("input", {
      type: "password",
      name: "token",
      required: true,
      autocomplete: "off",
      "aria-label": "Token",
    }),
    h("button.primary", "Sign in"),
  );
}

addEventListener("hashchange", route);
document.addEventListener("visibilitychange", refresh);
route();
