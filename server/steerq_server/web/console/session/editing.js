// Editing in the composer: a queued message in place, a failed or parked one as a new message.

import { change } from "../api.js";
import { fetchFile } from "./attachments.js";
import { withUploads } from "./outbox.js";
import { stateOf } from "./state.js";

export const editsInPlace = (message) => stateOf(message) === "QUEUED";

/** Its text and files, for the composer. Another's uploads cannot be claimed, so they are copied. */
export async function editable(page, message) {
  const { content, attachments = [] } = message.payload;
  const own = (each) => (each.uploadId && !page.isMine(message) ? fetchFile(page.id, each) : each);
  return { content, attachments: await Promise.all(attachments.map(own)) };
}

export async function saveEdit(page, { id: messageId, version }, written) {
  const payload = await withUploads(page.id, written);
  const updateMask = "content,attachments";
  await change("QueueService/Edit", {
    sessionId: page.id,
    messageId,
    version,
    payload,
    updateMask,
  });
}

/** The original is dismissed only once its replacement has been accepted. */
export async function resend(page, original, way, written) {
  const payload = { ...original.payload, ...written, kind: undefined }; // Now a person's prompt.
  const degraded = await page.outbox.send(way, payload, page.state.session.run?.id);
  await page.act("QueueService/Cancel", { messageId: original.id, version: original.version });
  return degraded;
}
