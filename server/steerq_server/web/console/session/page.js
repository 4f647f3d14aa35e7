// One session, live. `page` is what its views share: the state, and the things they can do.

import { call, change } from "../api.js";
import { fill, h, sync } from "../dom.js";
import { SESSIONS } from "../routes.js";
import { statusOf, statusPill } from "../status.js";
import { explain, t } from "../text.js";
import { chip, failure, icon, noticeLine } from "../widgets.js";
import { download } from "./attachments.js";
import { composerView } from "./composer.js";
import { History } from "./history.js";
import { Outbox } from "./outbox.js";
import { queueView } from "./queue.js";
import { SessionState } from "./state.js";
import { timelineView } from "./timeline.js";
import { undeliveredView } from "./undelivered.js";
import { follow } from "./watch.js";

export function sessionPage(id, caller, signal) {
  const state = new SessionState();
  const notice = noticeLine();
  const report = (error) => notice.show(explain(error), "bad");
  let history;
  let frame = 0;
  let isConnected = true;

  const page = {
    id,
    caller,
    state,
    notice,
    outbox: new Outbox(id, redraw),
    mayAct: caller.role !== "runtime",
    mergeEnabled: false,
    duringRun: "steer",
    hasEarlier: false,
    isLoadingHistory: true,
    isMine: (message) => message.queuedBy === caller.subject,
    download: (attachment) => download(id, attachment).catch(report),
    edit: (message) => composer.edit(message).catch(report),
    showEarlier: () => page.isLoadingHistory || loadEarlier(),
    async act(method, request, harmlessReason = null) {
      notice.clear();
      try {
        await change(method, { sessionId: id, ...request });
      } catch (error) {
        if (error.reason === "MERGE_DISABLED") loadSettings();
        if (error.reason !== harmlessReason) report(error);
      }
    },
  };

  const [timeline, undelivered, queue, composer] = [
    timelineView,
    undeliveredView,
    queueView,
    composerView,
  ].map((view) => view(page));
  const facts = h("div.facts");
  const head = h(
    "header.session-head",
    {},
    h("a.icon-button", { href: SESSIONS, "aria-label": t("session.back") }, icon("back")),
    h("h1", { dir: "auto" }, id),
    facts,
  );
  const panels = h("div.panels", { hidden: true }, undelivered.element, queue.element);
  const dock = h("div.dock", {}, panels, notice.element, page.mayAct && composer.element);
  const element = h("main.session", {}, head, timeline.element, dock);

  /** However many updates come, the views are drawn once a frame. */
  function redraw() {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      if (!state.session)
        return sync(facts, [["facts", () => reconnecting(isConnected), isConnected]]);
      page.outbox.settle(state);
      const { name, why } = statusOf(state.summary());
      sync(facts, [["facts", describe, name, why, state.session.config, isConnected]]);
      for (const view of [timeline, undelivered, queue, composer]) view.draw();
      panels.hidden = false;
    });
  }

  async function loadSettings() {
    const [settings, own] = await Promise.allSettled([
      call("SettingsService/GetSettings"),
      page.mayAct && call("SettingsService/GetPreferences"),
    ]);
    if (settings.value) page.mergeEnabled = Boolean(settings.value.effective.mergeEnabled);
    if (own.value)
      page.duringRun = own.value.preferences.duringRun === "DURING_RUN_QUEUE" ? "queue" : "steer";
    redraw();
  }

  async function loadEarlier() {
    page.isLoadingHistory = true;
    await history.loadEarlier().catch(report);
    page.isLoadingHistory = false;
    page.hasEarlier = history.hasEarlier;
    redraw();
  }

  function onUpdates(updates) {
    if (updates.some((update) => update.snapshot)) {
      history = new History(state, signal);
      loadEarlier();
    }
    if (!isConnected) loadSettings();
    isConnected = true;
    redraw();
  }

  function onBreak() {
    isConnected = false;
    redraw();
  }

  // Settings first, so that Enter never does one thing before they arrive and another after.
  loadSettings()
    .then(() => follow(id, state, signal, { onUpdates, onBreak }))
    .catch((error) => {
      facts.remove();
      fill(element, head, failure(error));
    });
  addEventListener("focus", loadSettings, { signal });
  return element;
}

const reconnecting = (isConnected) =>
  h("span", {}, !isConnected && chip(t("session.reconnecting"), "bad", "retry"));

function describe(status, why, { owner, pool } = {}, isConnected) {
  const fact = (key, value) => value && h("span.fact", {}, t(key), " ", h("bdi", {}, value));
  return h(
    "div",
    { role: "status" },
    statusPill(status),
    h("span.why", {}, why),
    reconnecting(isConnected),
    fact("session.owner", owner),
    fact("session.pool", pool),
  );
}
