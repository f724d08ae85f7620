// A window on a job's output. It follows the end until the reader scrolls up, and holds a bounded part.

import { get } from "./api.js";
import { h } from "./dom.js";
import { plain } from "./format.js";
import { card, empty, searchBox } from "./parts.js";

const MOST_LINES = 3000;

export function logView(app, job) {
  let pages = [];
  let following = true;
  let wantsEarlier = false;
  let keepInView = null;
  let filter = "";

  function trim(drop) {
    while (pages.length > 2 && pages.reduce((sum, page) => sum + page.lines.length, 0) > MOST_LINES) drop();
  }

  async function load() {
    if (wantsEarlier) {
      pages.unshift(await get(`view/jobs/${job}/log`, { before: pages[0].start }));
      [wantsEarlier, keepInView] = [false, pages[1].start];
      trim(() => pages.pop());
    } else if (following) {
      const page = await get(`view/jobs/${job}/log`, { after: pages.at(-1)?.end });
      if (!following || !page.lines.length) return;
      // The job may print faster than anyone reads. The lines in between are then under "earlier".
      pages = page.start === pages.at(-1)?.end ? [...pages, page] : [page];
      trim(() => pages.shift());
    }
  }

  function drawPage(page) {
    const draw = ({ rank, text, traceback }) => {
      const [label, shown] = [`[${rank ?? "new"}] `, plain(text)];
      const matches = (label + shown).toLowerCase().includes(filter);
      return matches && h("div", { class: traceback && "traceback" }, h("span.dim", label), shown);
    };
    if (page.drawnFor !== filter) {
      page.drawn = h("div", { key: page.start, "data-start": page.start }, page.lines.map(draw));
      page.drawnFor = filter;
    }
    return page.drawn;
  }

  function onscroll({ target }) {
    const isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 24;
    if (isAtEnd !== following) follow(isAtEnd);
  }

  function follow(wanted) {
    following = wanted;
    app.refresh();
  }

  function scroll(box) {
    if (following) box.scrollTop = box.scrollHeight;
    else if (keepInView != null)
      box.scrollTop = box.querySelector(`[data-start="${keepInView}"]`).offsetTop - 80;
    keepInView = null;
  }

  function showEarlier() {
    wantsEarlier = true;
    follow(false);
  }

  function setFilter(text) {
    filter = text.toLowerCase();
    app.redraw();
  }

  function draw() {
    const tools = [
      searchBox("Filter the loaded lines", setFilter),
      h("button", { "aria-pressed": String(following), onclick: () => follow(!following) }, "Follow"),
    ];
    const earlier =
      pages[0]?.start > 0 && h("button", { key: "earlier", onclick: showEarlier }, "Show earlier lines");
    const lines = h("div.lines", { tabindex: 0, onscroll, after: scroll }, earlier, pages.map(drawPage));
    return card("log", "Output", tools, pages.length ? lines : empty("Nothing has been printed."));
  }

  return { load, draw };
}
