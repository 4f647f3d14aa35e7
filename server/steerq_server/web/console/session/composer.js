// The box to write in. It empties as soon as a message is sent, and fills again if that fails.

import { h, sync } from "../dom.js";
import { ENTER, isComposing, shortcutOf } from "../keys.js";
import { explain, t } from "../text.js";
import { button, icon, iconButton } from "../widgets.js";
import { Draft } from "./draft.js";
import { editable, editsInPlace, resend, saveEdit } from "./editing.js";
import { sendButton, stopButton, waysFor } from "./send-controls.js";

export function composerView(page) {
  const { state, notice } = page;
  const ownDraft = new Draft(`steerq.draft.${page.id}`);
  let draft = ownDraft;
  /** The message that is being edited, in a draft apart. */
  let editing = null;

  const box = h("textarea", {
    rows: 1,
    dir: "auto",
    "aria-label": t("composer.label"),
    "data-focus-home": true,
    onkeydown,
    oninput() {
      draft.write(box.value);
      draw();
    },
    onpointerdown: () => control.firstChild?.closeMenu?.(),
  });
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange: attach });
  const [banner, files, hints, control] = [h("div"), h("div.files"), h("div.hints"), h("div")];
  const attachButton = iconButton("attach", t("composer.attach"), () => picker.click());
  const element = h(
    "div.composer",
    {},
    banner,
    files,
    box,
    h("footer", {}, attachButton, picker, hints, control),
  );

  function firstWay() {
    if (editing && editsInPlace(editing)) return "save";
    return state.session?.run ? page.duringRun : "send";
  }

  function onkeydown(event) {
    if (isComposing(event)) return;
    if (event.key === "Escape") return stopEditing();
    const shortcut = shortcutOf(event);
    if (!shortcut) return;
    event.preventDefault();
    const ways = waysFor(firstWay());
    send(ways[shortcut] ?? ways[ENTER]);
  }

  function attach() {
    draft.attachments = [...draft.attachments, ...picker.files];
    picker.value = "";
    showDraft();
  }

  async function send(way) {
    if (draft.isEmpty || !state.session) return;
    const written = draft.take();
    const original = editing;
    stopEditing();
    notice.clear();
    try {
      const degraded = await deliver(way, written, original);
      if (degraded)
        notice.show(t("composer.degraded", { cause: t(`degraded.${degraded}`) }), "warn");
    } catch (error) {
      // An edit that came too late stays as plain text; any other can be tried again.
      const isStale = ["MESSAGE_CHANGED", "MESSAGE_NOT_WAITING", "MESSAGE_NOT_EDITABLE"].includes(
        error.reason,
      );
      if (original && !isStale && !editing) startEditing(original, written);
      else ownDraft.putBack(written);
      notice.show(t("composer.notSent", { cause: explain(error) }), "bad");
      showDraft();
    }
  }

  function deliver(way, written, original) {
    if (way === "save") return saveEdit(page, original, written);
    if (original) return resend(page, original, way, written);
    return page.outbox.send(way, written, state.session.run?.id);
  }

  async function edit(message) {
    startEditing(message, await editable(page, message));
  }

  function startEditing(message, written) {
    editing = message;
    draft = new Draft();
    draft.putBack(written);
    showDraft();
  }

  function stopEditing() {
    draft = ownDraft;
    editing = null;
    showDraft();
  }

  function showDraft() {
    box.value = draft.content;
    draw();
    box.focus();
  }

  const editingBanner = (message) =>
    h(
      "div.editing",
      {},
      icon("edit"),
      t(editsInPlace(message) ? "composer.editing" : "composer.rewriting"),
      button(t("composer.cancel"), stopEditing, { look: "link" }),
    );

  function file(attachment) {
    const { name } = attachment;
    function detach() {
      draft.attachments = draft.attachments.filter((each) => each !== attachment);
      showDraft();
    }
    return h(
      "span.file",
      {},
      icon("file"),
      h("bdi", {}, name),
      iconButton("close", t("composer.detach", { name }), detach),
    );
  }

  // It names its run, so it can never reach the next; and its reply changes nothing here.
  const stop = (runId) => page.act("SteeringService/StopRun", { runId }, "RUN_REPLACED");

  function draw() {
    const run = state.session?.run;
    const first = firstWay();
    box.placeholder = t(`composer.placeholder.${first}`);
    sync(banner, [editing && ["editing", editingBanner, editing]]);
    sync(
      files,
      draft.attachments.map((each) => [each, () => file(each)]),
    );
    sync(hints, [["hints", shortcutHints, first]]);
    const isStopping = run?.state === "RUN_STATE_STOPPING";
    sync(control, [
      run && draft.isEmpty && !editing
        ? [
            "stop",
            () => stopButton(() => isStopping || stop(run.id), isStopping),
            run.id,
            isStopping,
          ]
        : ["send", sendButton, first, !draft.isEmpty, send],
    ]);
  }

  box.value = draft.content;
  draw();
  return { element, draw, edit };
}

function shortcutHints(first) {
  const ways = Object.entries(waysFor(first));
  const hint = (keys, key) => h("span", {}, h("kbd", {}, keys), t(key));
  return h(
    "div",
    {},
    ways.map(([keys, way]) => hint(keys, `composer.${way}`)),
    ways.length === 1 && hint(t("key.shiftEnter"), "composer.newLine"),
  );
}
