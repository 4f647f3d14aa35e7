// Following a session through Watch.

import { ApiError, sleep, stream } from "../api.js";

const FIRST_DELAY_MS = 250;
const LONGEST_DELAY_MS = 4000;

/** Yields a list of whole updates for each response. Without `afterRevision`, a snapshot is first. */
export async function* watch(sessionId, afterRevision, signal) {
  const request = { cursors: [{ sessionId, afterRevision }] };
  let messages = [];
  for await (const { updates = [] } of stream("QueueService/Watch", [request], signal)) {
    const whole = [];
    for (const update of updates) {
      const { ended } = update;
      if (ended) throw new ApiError(ended.reason.slice("ERROR_REASON_".length), ended.message);
      messages = messages.concat(update.messages ?? []);
      if (!update.more) whole.push({ ...update, messages: messages.splice(0) });
    }
    yield whole;
  }
}

/** Keeps `state` current through broken connections. Throws once the session is closed to us. */
export async function follow(sessionId, state, signal, { onUpdates, onBreak }) {
  let delay = FIRST_DELAY_MS;
  while (!signal.aborted) {
    const whileSeen = await untilHidden(signal);
    try {
      const cursor = state.session ? state.revision : undefined;
      for await (const updates of watch(sessionId, cursor, whileSeen)) {
        for (const update of updates) state.apply(update);
        delay = FIRST_DELAY_MS;
        onUpdates(updates);
      }
    } catch (error) {
      if (whileSeen.aborted) continue;
      if (!error.isTransient) throw error;
      onBreak();
      await sleep(delay);
      delay = Math.min(delay * 2, LONGEST_DELAY_MS);
    }
  }
}

// A browser opens only six connections to a host, so a tab in the background gives its own up.
async function untilHidden(signal) {
  const nextChange = (then) =>
    document.addEventListener("visibilitychange", then, { once: true, signal });
  if (document.hidden) await new Promise(nextChange);
  const hidden = new AbortController();
  nextChange(() => hidden.abort());
  return AbortSignal.any([signal, hidden.signal]);
}
