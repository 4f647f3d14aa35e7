// The list of sessions: one page at a time, so that its cost does not grow with their number.

import { call, randomId } from "./api.js";
import { h, sync } from "./dom.js";
import { sessionRoute } from "./routes.js";
import { statusOf, statusPill } from "./status.js";
import { t } from "./text.js";
import { button, elapsed, failure, icon } from "./widgets.js";

const PAGE_SIZE = 50;
const REFRESH_MS = 2000;
const COLUMNS = ["session", "status", "for", "why", "messages"];

// Kept while a session is open, so that going back returns to the same place.
const place = { idPrefix: "", activeOnly: true, pageTokens: [] };

export function sessionsPage(caller, signal) {
  const rows = h("tbody");
  const instead = h("div");
  const pager = h("div.pager");
  const head = COLUMNS.map((name) => h("th", { scope: "col" }, t(`sessions.column.${name}`)));
  const table = h("table.sessions", { hidden: true }, h("thead", {}, h("tr", {}, head)), rows);
  let latest = 0;
  let timer;

  async function load() {
    const mine = ++latest;
    clearTimeout(timer);
    if (signal.aborted || document.hidden) return;
    const { idPrefix, activeOnly, pageTokens } = place;
    const request = { idPrefix, activeOnly, pageSize: PAGE_SIZE, pageToken: pageTokens.at(-1) };
    const reply = await call("QueueService/ListSessions", request).catch((error) => ({ error }));
    if (mine !== latest) return;
    draw(reply);
    timer = setTimeout(load, REFRESH_MS);
  }

  function go(changes) {
    Object.assign(place, { pageTokens: [] }, changes);
    load();
  }

  function draw({ sessions = [], nextPageToken, error }) {
    const { idPrefix, activeOnly, pageTokens } = place;
    table.hidden = !sessions.length;
    sync(
      rows,
      sessions.map((each) => [each.session.id, () => row(each), each.session.revision]),
    );
    sync(instead, [
      error && ["error", () => failure(error), error.message],
      !error && table.hidden && ["empty", empty, idPrefix, activeOnly],
    ]);
    const isPaged = nextPageToken || pageTokens.length;
    sync(pager, [isPaged && ["pages", pages, pageTokens, nextPageToken]]);
  }

  function pages(tokens, next) {
    const turn = (name, pageTokens, enabled) => {
      const onclick = () => enabled && go({ pageTokens });
      const attributes = { onclick, "data-control": name, "aria-disabled": !enabled };
      return h("button.button", attributes, t(`sessions.${name}`));
    };
    return h(
      "div",
      {},
      h("span.muted", {}, t("sessions.page", { number: tokens.length + 1 })),
      turn("previous", tokens.slice(0, -1), tokens.length),
      turn("next", [...tokens, next], next),
    );
  }

  function empty(prefix, activeOnly) {
    const key = prefix ? "noMatch" : activeOnly ? "noneActive" : "none";
    const showAll = () => filter.querySelector("input:not(:checked)").click();
    return h(
      "div.empty",
      {},
      icon("queue"),
      h("p", {}, t(`sessions.${key}`, { prefix })),
      activeOnly && button(t("sessions.showAll"), showAll),
    );
  }

  const choice = (key, activeOnly) => {
    const onchange = () => go({ activeOnly });
    const checked = activeOnly === place.activeOnly;
    return h("label", {}, h("input", { type: "radio", name: "show", checked, onchange }), t(key));
  };
  const filter = h(
    "div.segmented",
    { role: "radiogroup", "aria-label": t("sessions.show") },
    choice("sessions.active", true),
    choice("sessions.all", false),
  );
  const search = h("input.field", {
    type: "search",
    value: place.idPrefix,
    placeholder: t("sessions.search"),
    "aria-label": t("sessions.search"),
    oninput: () => go({ idPrefix: search.value.trim() }),
  });
  const create = () => location.assign(sessionRoute(`chat-${randomId(4)}`));
  const mayCreate = ["admin", "service"].includes(caller.role);

  document.addEventListener("visibilitychange", load, { signal });
  load();
  return h(
    "main.scroller",
    {},
    h(
      "div.page",
      {},
      h(
        "div.page-head",
        {},
        h("h1", { tabindex: -1, "data-focus-home": true }, t("sessions.title")),
        h("p.muted", {}, t("sessions.lead")),
        mayCreate && button(t("sessions.new"), create, { symbol: "plus", look: "primary" }),
      ),
      h("div.toolbar", {}, h("div.search", {}, icon("search"), search), filter),
      h("div.card", {}, table, instead),
      pager,
    ),
  );
}

function row(summary) {
  const { id, config: { owner } = {} } = summary.session;
  const { name, since, why } = statusOf(summary);
  const counts = ["steering", "queued", "parked"]
    .filter((kind) => summary[kind])
    .map((kind) => t(`sessions.${kind}`, { count: summary[kind] }));
  const oldest = summary.waitingSince;
  return h(
    "tr",
    {},
    h(
      "td",
      {},
      h("a", { href: sessionRoute(id), dir: "auto" }, id),
      owner && h("small", {}, owner),
    ),
    h("td", {}, statusPill(name)),
    h("td", {}, since && elapsed(since)),
    h("td.muted", {}, why),
    h(
      "td",
      {},
      counts.join(", "),
      oldest && h("small", {}, t("sessions.oldest"), " ", elapsed(oldest)),
    ),
  );
}
