// What a session is doing, since when, and why.

import { h } from "./dom.js";
import { t } from "./text.js";

const TONES = {
  running: "good",
  stopping: "bad",
  paused: "warn",
  held: "warn",
  waiting: "accent",
  idle: "neutral",
};

/** Takes a SessionSummary, in which `isReady` may stand for `readySince`. */
export function statusOf(summary) {
  const { session, queued = 0, held = 0, steering = 0, parked = 0 } = summary;
  const { isReady, readySince, waitingSince, updatedAt } = summary;
  const { run, paused, config: { pool } = {} } = session;
  const status = (name, since, why, values) => ({ name, since, why: t(`why.${why}`, values) });

  if (readySince || isReady)
    return status("waiting", readySince, pool ? "worker" : "noPool", { pool });
  switch (run?.state) {
    case undefined:
      break;
    case "RUN_STATE_PAUSED": {
      const reason = run.pauseReason;
      return status("paused", run.stateSince, reason ? "runPausedFor" : "runPaused", { reason });
    }
    case "RUN_STATE_STOPPING":
      return status("stopping", run.stateSince, "stopping");
    case "RUN_STATE_CLOSING":
      return status("running", run.startedAt, "closing");
    default:
      return status("running", run.startedAt, steering ? "steering" : "running", {
        count: steering,
      });
  }
  if (paused) return status("paused", waitingSince ?? updatedAt, "queuePaused");
  if (queued && held === queued) return status("held", waitingSince, "held");
  return status("idle", updatedAt, parked ? "parked" : "idle");
}

export const statusPill = (name) =>
  h(`span.chip.status.${TONES[name]}`, { "data-status": name }, t(`status.${name}`));
