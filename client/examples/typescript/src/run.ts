// One run, as an agent sees it. Its methods outlast reconnects.
import { EventEmitter, once } from "node:events";

import type { FinishFrame } from "../generated/steerq/v1/FinishFrame";
import type { Link, Message, RuntimeFrame, ServiceFrame } from "./link";

const GONE = ["ERROR_REASON_RUN_ENDED", "ERROR_REASON_NOT_RUN_HOLDER"];

export class Run extends EventEmitter<{ attached: []; steers: [] }> {
  readonly sessionId: string;
  readonly id: string;
  readonly turn: Message[];
  steersWaiting = false;
  private readonly holdId: string;
  private readonly stopped = new AbortController();
  private readonly lost = new AbortController();
  /** Fires when the agent must stop: it was told to, or the run is no longer ours. */
  readonly signal = AbortSignal.any([this.stopped.signal, this.lost.signal]);
  private readonly seen = new Set<string>();
  private unread: Message[] = [];
  private attached = true;
  private leaseTimer?: NodeJS.Timeout;

  constructor(
    private readonly link: Link,
    push: ServiceFrame,
  ) {
    super();
    this.sessionId = push.sessionId;
    this.id = push.runId;
    this.holdId = push.turn!.holdId;
    this.receive(push);
    this.turn = this.unread.splice(0);
  }

  /** The waiting steers. If a final pull is empty, the answer stands. */
  async pull({ final = false } = {}): Promise<Message[]> {
    // What a lost reply held comes with the attach, so pulling again loses nothing.
    await this.request({ pull: { final } });
    this.signal.throwIfAborted();
    return this.unread.splice(0);
  }

  /** Says that the messages are in the history, the first of them at `index`. */
  async ack(messages: Message[], index: number): Promise<void> {
    const handouts = messages.map(({ id, attempt }, offset) => ({
      messageId: id,
      attempt,
      index: index + offset,
    }));
    await this.request({ ack: { messages: handouts } });
  }

  /** Ends the run, unless it is over or someone else's already. */
  async finish(finish: FinishFrame): Promise<void> {
    try {
      await this.request({ finish });
    } catch (error) {
      if (!this.lost.signal.aborted) throw error;
    } finally {
      clearTimeout(this.leaseTimer);
    }
  }

  /** Takes in a reply or a push, in the order of the stream. */
  receive(frame: ServiceFrame): void {
    for (const message of frame.messages) {
      const handout = `${message.id}/${message.attempt}`;
      if (!this.seen.has(handout)) this.unread.push(message);
      this.seen.add(handout);
    }
    if (frame.stop || frame.reply?.state === "RUN_STATE_STOPPING") this.stopped.abort();
    if (frame.ended || (frame.error && GONE.includes(frame.error.reason))) this.lost.abort();
    this.steersWaiting =
      frame.steersWaiting?.waiting ?? frame.reply?.steersWaiting ?? this.steersWaiting;
    if (this.steersWaiting) this.emit("steers");
  }

  disconnected(): void {
    this.attached = false;
    // After a lease without contact, the turn may be running elsewhere.
    this.leaseTimer ??= setTimeout(() => this.lost.abort(), this.link.leaseMs);
  }

  async reattach(): Promise<void> {
    if (this.lost.signal.aborted) return;
    const attach = { holdId: this.holdId, generation: this.link.generation };
    const answer = await this.send({ attach });
    if (answer?.error) this.lost.abort();
    if (!answer?.reply) return;
    if (this.lost.signal.aborted) {
      // The agent gave up while the attach was on its way. Unfinished, the run would stay ours.
      await this.send({ finish: { outcome: "RUN_OUTCOME_ABANDONED" } });
      return;
    }
    clearTimeout(this.leaseTimer);
    this.leaseTimer = undefined;
    this.attached = true;
    this.emit("attached");
  }

  /** Sends a frame until it is answered. */
  private async request(frame: RuntimeFrame): Promise<void> {
    let answer;
    while (!answer) {
      this.lost.signal.throwIfAborted();
      if (!this.attached) await once(this, "attached", { signal: this.lost.signal });
      answer = await this.send(frame);
    }
    if (answer.error) throw new Error(answer.error.message);
  }

  private send(frame: RuntimeFrame): Promise<ServiceFrame | undefined> {
    return this.link.request({ ...frame, sessionId: this.sessionId, runId: this.id });
  }
}
