// Failed and parked messages, which wait for a person's choice.

import { h, sync } from "../dom.js";
import { t } from "../text.js";
import { button, chip } from "../widgets.js";
import { attachments, content, senderOf } from "./message.js";
import { stateOf } from "./state.js";

const PREVIEW_CHARACTERS = 200;

export function undeliveredView(page) {
  const rows = h("ol.rows");
  const element = h("section.panel.undelivered", { "aria-label": t("undelivered.title") }, rows);

  function row(message) {
    const { id: messageId, version, payload, failureReason } = message;
    const isParked = stateOf(message) === "PARKED";
    const control = (name, symbol, onclick) =>
      button(t(`undelivered.${name}`), onclick, { symbol, look: "quiet" });
    const mayRetry = !isParked || page.isMine(message);
    return h(
      "li",
      {},
      h("div.what", {}, content(payload, PREVIEW_CHARACTERS), attachments(payload, page.download)),
      h(
        "div.about",
        {},
        isParked ? chip(t("undelivered.parked"), "warn") : chip(t("undelivered.failed"), "bad"),
        h("bdi", {}, senderOf(message)),
        h("bdi.reason", {}, isParked ? t("undelivered.missed") : failureReason),
      ),
      page.mayAct &&
        h(
          "div.actions",
          {},
          mayRetry &&
            control("retry", "retry", () => page.act("QueueService/Retry", { messageId })),
          control("edit", "edit", () => page.edit(message)),
          control("dismiss", "close", () =>
            page.act("QueueService/Cancel", { messageId, version }),
          ),
        ),
    );
  }

  function draw() {
    const messages = page.state.inState("FAILED", "PARKED");
    sync(
      rows,
      messages.map((message) => [message.id, row, message]),
    );
    element.hidden = !messages.length;
  }

  return { element, draw };
}
