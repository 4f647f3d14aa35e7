// The install's settings and the caller's own preference, under one save bar.

import { call, change } from "./api.js";
import { fill, h } from "./dom.js";
import { OTHER_ENTER } from "./keys.js";
import { explain, t } from "./text.js";
import { button, chip, failure, noticeLine } from "./widgets.js";

const LARGEST_CAPACITY = 2 ** 31 - 1;

export function settingsPage(caller) {
  const page = h("main.settings", {}, h("p.empty", {}, t("app.loading")));
  async function load() {
    try {
      const [{ effective }, own] = await Promise.all([
        call("SettingsService/GetSettings"),
        caller.role !== "runtime" && call("SettingsService/GetPreferences"),
      ]);
      fill(page, settingsForm(caller, effective, own.preferences));
      page.querySelector("h1").focus();
    } catch (error) {
      fill(page, failure(error, load));
    }
  }
  load();
  return page;
}

// Protobuf's JSON leaves out zero and false.
const valuesOf = ({ maxPerSession = 0, mergeEnabled = false, autoMergeEnabled = false }) => ({
  maxPerSession,
  mergeEnabled,
  autoMergeEnabled,
});

function settingsForm(caller, effective, preferences) {
  const saved = { ...valuesOf(effective), ...preferences };
  const notice = noticeLine();
  const unsaved = h("span.muted");
  const save = h("button.button.primary", {}, t("settings.save"));
  const discard = button(t("settings.discard"), showSaved);
  const form = h(
    "form",
    { novalidate: true, oninput: showChanges, onsubmit },
    h(
      "div.scroller",
      {},
      h(
        "div.page",
        {},
        h("div.page-head", {}, h("h1", { tabindex: -1 }, t("settings.title"))),
        queueCard(!caller.mayUpdateSettings, effective.locked),
        preferences && preferenceCard(),
      ),
    ),
    h("footer.save-bar", {}, h("div", {}, h("div", {}, notice.element, unsaved), discard, save)),
  );
  const fields = form.elements;

  // Only what was touched is sent, so another admin's change to the rest stands.
  function changes() {
    const entered = {
      maxPerSession: fields.maxPerSession.valueAsNumber,
      mergeEnabled: fields.mergeEnabled.checked,
      autoMergeEnabled: fields.autoMergeEnabled.checked,
      duringRun: fields.duringRun?.value,
    };
    return Object.entries(entered).filter(([name, value]) => value !== saved[name]);
  }

  function showChanges() {
    const isClean = !changes().length;
    notice.clear();
    fill(unsaved, !isClean && t("settings.unsaved"));
    for (const each of [save, discard]) each.setAttribute("aria-disabled", isClean);
  }

  function showSaved() {
    fields.maxPerSession.value = saved.maxPerSession;
    fields.mergeEnabled.checked = saved.mergeEnabled;
    fields.autoMergeEnabled.checked = saved.autoMergeEnabled;
    if (preferences) fields.duringRun.value = saved.duringRun;
    showChanges();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (!changes().length) return;
    if (!fields.maxPerSession.checkValidity()) {
      fields.maxPerSession.focus();
      return notice.show(t("settings.capacity.invalid", { most: LARGEST_CAPACITY }), "bad");
    }
    const { duringRun, ...settings } = Object.fromEntries(changes());
    try {
      if (Object.keys(settings).length) {
        await change("SettingsService/UpdateSettings", settings);
        Object.assign(saved, settings);
      }
      if (duringRun) {
        await change("SettingsService/UpdatePreferences", { preferences: { duringRun } });
        saved.duringRun = duringRun;
      }
      showChanges();
      notice.show(t("settings.saved"), "good");
    } catch (error) {
      notice.show(explain(error), "bad");
    }
  }

  showSaved();
  return form;
}

function queueCard(readOnly, locked) {
  const capacity = h("input.field", {
    name: "maxPerSession",
    type: "number",
    inputmode: "numeric",
    min: 0,
    max: LARGEST_CAPACITY,
    required: true,
    disabled: readOnly || locked,
  });
  const toggle = (name) =>
    h("input.switch", { name, type: "checkbox", role: "switch", disabled: readOnly });
  return card(
    "settings.queue",
    [t("settings.queue.lead"), readOnly && chip(t("settings.readOnly"), "neutral", "lock")],
    setting(
      "settings.capacity",
      capacity,
      locked && chip(t("settings.capacity.locked"), "warn", "lock"),
    ),
    setting("settings.merge", toggle("mergeEnabled")),
    setting("settings.autoMerge", toggle("autoMergeEnabled")),
  );
}

function preferenceCard() {
  const option = (value) => h("input.radio", { type: "radio", name: "duringRun", value });
  return card(
    "settings.duringRun",
    t("settings.duringRun.lead", { key: OTHER_ENTER }),
    setting("composer.steer", option("DURING_RUN_STEER")),
    setting("composer.queue", option("DURING_RUN_QUEUE")),
  );
}

const card = (key, lead, ...rows) =>
  h(
    "section.card",
    { "aria-labelledby": key },
    h("header", {}, h("h2", { id: key }, t(key)), h("p.muted", {}, lead)),
    rows,
  );

function setting(key, control, note) {
  control.setAttribute("aria-labelledby", key);
  control.setAttribute("aria-describedby", `${key}.hint`);
  const hint = h("span.muted", { id: `${key}.hint` }, t(`${key}.hint`));
  return h("label.setting", {}, h("span", {}, h("b", { id: key }, t(key)), hint, note), control);
}
