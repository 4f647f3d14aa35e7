// A steerable tool loop. The model is scripted: it waits for a slow build, then answers.
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";

import { Link, type Message } from "./link";
import type { Run } from "./run";
import { serve } from "./worker";

interface Entry {
  role: "user" | "assistant" | "tool";
  text: string;
}

/** Stands in for a call to a model. */
function model(history: Entry[]): { text: string; callsTool: boolean } {
  if (!history.some(({ role }) => role === "tool")) {
    return { text: "Waiting for the build.", callsTool: true };
  }
  const asked = history.filter(({ role }) => role === "user").map(({ text }) => text);
  return { text: `Done: ${asked.join(" + ")}`, callsTool: false };
}

/** A tool that sleeps for half a minute, and wakes for a steer or a stop. */
async function waitForBuild(run: Run): Promise<string> {
  if (run.steersWaiting) return "still building";
  const woken = new AbortController();
  const signal = AbortSignal.any([run.signal, woken.signal]);
  return Promise.race([
    sleep(30_000, "built", { signal }),
    once(run, "steers", { signal }).then(() => "still building"),
  ]).finally(() => woken.abort());
}

async function agent(run: Run): Promise<void> {
  const history: Entry[] = [];
  const say = (line: string) => console.log(`[${run.sessionId}] ${line}`);
  const record = (role: Entry["role"], text: string) => {
    history.push({ role, text });
    say(`${role}: ${JSON.stringify(text)}`);
  };
  run.on("attached", () => say("reattached"));

  let incoming: Message[] = run.turn;
  for (;;) {
    const index = history.length;
    for (const message of incoming) record("user", message.payload!.content);
    if (incoming.length) await run.ack(incoming, index);

    const { text, callsTool } = model(history);
    record("assistant", text);
    if (callsTool) record("tool", await waitForBuild(run));

    incoming = await run.pull({ final: !callsTool });
    if (!callsTool && !incoming.length) return;
  }
}

const { STEERQ_ADDRESS, STEERQ_TOKEN } = process.env;
if (!STEERQ_ADDRESS || !STEERQ_TOKEN) {
  console.error("Set STEERQ_ADDRESS (host:port) and STEERQ_TOKEN (a runtime token).");
  process.exit(2);
}
const link = new Link(STEERQ_ADDRESS, STEERQ_TOKEN);
link.on("up", () => console.log("connected"));
link.on("down", () => console.log("disconnected"));
serve(link, process.argv[2] ?? "default", agent).catch((error: Error) => {
  console.error(error.message);
  process.exit(1);
});
