// Sending: in the order typed, and once, even when a send that seemed to fail is made again.

import { change, randomId } from "../api.js";
import { upload } from "./attachments.js";

export class Outbox {
  /** Sent, and neither refused nor seen in the session yet. */
  pending = [];
  #sessionId;
  #onChange;
  #last = Promise.resolve();
  #inDoubt = new Map();

  constructor(sessionId, onChange) {
    this.#sessionId = sessionId;
    this.#onChange = onChange;
  }

  /**
   * `way` is "send", "queue", "steer" or "interrupt". An attachment may be a File, to upload.
   * Gives the reason why a steer was queued instead, if it was.
   */
  async send(way, payload, runId) {
    const likeness = JSON.stringify([
      payload.content,
      payload.attachments.map((each) => each.name),
    ]);
    const item = { way, payload, runId, requestId: this.#inDoubt.get(likeness) ?? randomId() };
    this.#inDoubt.delete(likeness);
    this.pending.push(item);
    this.#onChange();
    const sent = this.#last.then(() => this.#admit(item));
    this.#last = sent.catch(() => {});
    try {
      const { revision, degraded } = await sent;
      item.revision = Number(revision);
      return degraded?.slice("ERROR_REASON_".length);
    } catch (error) {
      item.revision = 0;
      if (error.reason === "REQUEST_ID_REUSED") return undefined; // It did arrive, another way.
      if (error.isTransient) this.#inDoubt.set(likeness, item.requestId);
      throw error;
    } finally {
      this.#onChange();
    }
  }

  /** Forgets what the session now shows by itself. */
  settle(state) {
    if (!this.pending.length) return;
    const seen = new Set([...state.messages.values()].flatMap((each) => each.requestIds));
    const isSettled = ({ requestId, revision }) =>
      seen.has(requestId) || revision <= state.revision;
    this.pending = this.pending.filter((item) => !isSettled(item));
  }

  async #admit({ way, payload, runId, requestId }) {
    const sessionId = this.#sessionId;
    const request = { sessionId, requestId, payload: await withUploads(sessionId, payload) };
    const enqueue = () => change("QueueService/Enqueue", request);
    if (way === "send" || way === "queue") return enqueue();
    const urgency = way === "steer" ? "URGENCY_BOUNDARY" : "URGENCY_INTERRUPT";
    try {
      return await change("SteeringService/Steer", { ...request, urgency, runId });
    } catch (error) {
      if (error.reason !== "STEER_TOO_LONG") throw error;
      return { ...(await enqueue()), degraded: `ERROR_REASON_${error.reason}` };
    }
  }
}

export async function withUploads(sessionId, payload) {
  const attachments = [];
  for (const each of payload.attachments) {
    attachments.push(each instanceof File ? await upload(sessionId, each) : each);
  }
  return { ...payload, attachments };
}
