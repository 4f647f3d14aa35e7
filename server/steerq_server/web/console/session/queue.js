// The queue and its controls. Only its front is drawn until more is asked for.

import { h, sync } from "../dom.js";
import { t } from "../text.js";
import { button, chip, iconButton } from "../widgets.js";
import { attachments, content, marks, senderOf } from "./message.js";
import { isEditable } from "./state.js";

const ROWS_AT_ONCE = 50;
const PREVIEW_CHARACTERS = 200;

export function queueView(page) {
  const { state, act } = page;
  const head = h("div");
  const rows = h("ol.rows");
  const element = h("section.panel.queue", { "aria-label": t("queue.title") }, head, rows);
  let limit = ROWS_AT_ONCE;

  function mayMerge(upper, lower) {
    if (!(page.mergeEnabled && upper && isEditable(upper) && isEditable(lower))) return false;
    const oneTask = upper.senderTaskId && upper.senderTaskId === lower.senderTaskId;
    return Boolean(oneTask) || (page.isMine(upper) && page.isMine(lower));
  }

  function move(id, by) {
    const messageIds = state.inState("QUEUED").map((each) => each.id);
    const at = messageIds.indexOf(id);
    if (!messageIds[at] || !messageIds[at + by]) return;
    messageIds.splice(at + by, 0, ...messageIds.splice(at, 1));
    act("QueueService/Reorder", { messageIds });
  }

  function row(message, aboveId, isLast, isMergeable, offersMerge) {
    const { id: messageId, version, payload } = message;
    const sendNow = () =>
      act("QueueService/SendNow", { messageIds: [messageId], runId: state.session.run?.id });
    const merge = () => act("QueueService/Merge", { messageId, aboveId });
    const remove = () => act("QueueService/Cancel", { messageId, version });
    const mayEdit = isEditable(message) && page.isMine(message);
    return h(
      "li",
      {},
      h("div.what", {}, content(payload, PREVIEW_CHARACTERS), attachments(payload, page.download)),
      h(
        "div.about",
        {},
        message.sendNow && chip(t("message.next"), "accent"),
        message.held && chip(t("message.held"), "warn"),
        marks(message),
        h("bdi", {}, senderOf(message)),
      ),
      page.mayAct &&
        h(
          "div.actions",
          {},
          iconButton("interrupt", t("queue.sendNow"), sendNow),
          iconButton("edit", t("queue.edit"), () => page.edit(message), mayEdit),
          offersMerge && iconButton("merge", t("queue.merge"), merge, isMergeable),
          iconButton("up", t("queue.up"), () => move(messageId, -1), Boolean(aboveId)),
          iconButton("down", t("queue.down"), () => move(messageId, 1), !isLast),
          iconButton("close", t("queue.remove"), remove),
        ),
    );
  }

  function heading(count, held, capacity, paused) {
    const counted = { count: count - held, capacity };
    const control = (name, method, symbol) =>
      button(t(`queue.${name}`), () => act(method), { symbol, look: "quiet" });
    return h(
      "header",
      {},
      h("h2", {}, t("queue.title")),
      h("span.muted", {}, t(capacity ? "queue.countOf" : "queue.count", counted)),
      held && chip(t("queue.heldCount", { count: held }), "warn"),
      paused && chip(t("queue.paused"), "warn", "pause"),
      page.mayAct &&
        h(
          "div.actions",
          {},
          (paused || held) && control("resume", "QueueService/Resume", "play"),
          !paused && control("pause", "QueueService/Pause", "pause"),
        ),
    );
  }

  function more(count) {
    const showMore = () => {
      limit += ROWS_AT_ONCE;
      draw();
    };
    return h(
      "li.more",
      {},
      button(t("queue.more", { count }), showMore, { symbol: "plus", look: "quiet" }),
    );
  }

  function draw() {
    const { capacity, paused } = state.session;
    const queue = state.inState("QUEUED");
    const held = queue.filter((each) => each.held).length;
    sync(head, [["heading", heading, queue.length, held, capacity, paused]]);
    const front = queue.slice(0, limit).map((message, at) => {
      const above = queue[at - 1];
      const isLast = at === queue.length - 1;
      return [
        message.id,
        row,
        message,
        above?.id,
        isLast,
        mayMerge(above, message),
        page.mergeEnabled,
      ];
    });
    sync(rows, [...front, queue.length > limit && ["more", more, queue.length - limit]]);
  }

  return { element, draw };
}
