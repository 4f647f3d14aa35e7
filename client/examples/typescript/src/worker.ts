// A worker with one slot: takes a turn from the pool, runs the agent, and offers the slot again.
import { randomUUID } from "node:crypto";

import type { Link, ServiceFrame } from "./link";
import { Run } from "./run";

export function serve(link: Link, pool: string, agent: (run: Run) => Promise<void>): Promise<never> {
  let run: Run | undefined;

  async function offer(): Promise<void> {
    const answer = await link.request({
      offer: { pool, slots: 1, holdId: randomUUID(), capabilities: { steers: true } },
    });
    if (answer?.error) throw new Error(answer.error.message);
  }

  async function work(push: ServiceFrame): Promise<void> {
    const current = (run = new Run(link, push));
    try {
      await agent(current);
      await current.finish({ outcome: "RUN_OUTCOME_COMPLETED" });
    } catch (error) {
      await current.finish(
        current.signal.aborted
          ? { outcome: "RUN_OUTCOME_ABORTED" }
          : { outcome: "RUN_OUTCOME_FAILED", reason: String(error).slice(0, 1000) },
      );
    }
    run = undefined;
    await offer();
  }

  return new Promise((_, fail) => {
    // Slots die with their stream; runs outlive it.
    link.on("up", () => (run ? run.reattach() : offer()).catch(fail));
    link.on("down", () => run?.disconnected());
    link.on("frame", (frame) => {
      if (frame.turn) work(frame).catch(fail);
      else if (frame.sessionId === run?.sessionId && frame.runId === run.id) run.receive(frame);
    });
    link.stayConnected().catch(fail);
  });
}
