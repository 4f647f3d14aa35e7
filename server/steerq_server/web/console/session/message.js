// The parts of a message that look the same wherever it is shown.

import { fill, h } from "../dom.js";
import { fileSize, t } from "../text.js";
import { button, chip, icon } from "../widgets.js";

const SHOWN_CHARACTERS = 1500;

export const senderOf = ({ queuedBy, senderTaskId }) =>
  senderTaskId ? t("message.agent", { task: senderTaskId }) : queuedBy;

export function content({ content = "" }, limit = SHOWN_CHARACTERS) {
  const text = h("p.content", { dir: "auto" }, content);
  if (content.length <= limit) return content && text;
  const showAll = button(t("message.showAll"), () => fill(text, content), { look: "link" });
  return fill(text, content.slice(0, limit), "… ", showAll);
}

export function attachments({ attachments = [] }, download) {
  const item = (attachment) => {
    const { name, uploadId, uri, size, sizeBytes = size } = attachment;
    const label = [
      icon("file"),
      h("bdi", {}, name),
      sizeBytes && h("small", {}, fileSize(Number(sizeBytes))),
    ];
    if (!uploadId) return h("span.file", { title: uri }, label);
    const onclick = () => download(attachment);
    return h("button.file", { onclick, "aria-label": t("message.download", { name }) }, label);
  };
  return attachments.length > 0 && h("div.files", {}, attachments.map(item));
}

export const marks = ({ parts, attempt }) => [
  parts > 1 && chip(t("message.parts", { count: parts })),
  attempt > 1 && chip(t("message.attempt", { count: attempt }), "warn"),
];
