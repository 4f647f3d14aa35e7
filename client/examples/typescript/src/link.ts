// The Connect stream: numbers frames, pairs them with replies, and reopens the stream when it ends.
import { EventEmitter } from "node:events";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

import type { ProtoGrpcType } from "../generated/steering";
import type { Message__Output as Message } from "../generated/steerq/v1/Message";
import type { RuntimeFrame } from "../generated/steerq/v1/RuntimeFrame";
import type { ServiceFrame__Output as ServiceFrame } from "../generated/steerq/v1/ServiceFrame";
import type { SteeringServiceClient } from "../generated/steerq/v1/SteeringService";

export type { Message, RuntimeFrame, ServiceFrame };

const PROTOS = path.resolve(__dirname, "../../../../../protos");
const HOPELESS = [grpc.status.UNAUTHENTICATED, grpc.status.PERMISSION_DENIED];

export class Link extends EventEmitter<{ up: []; down: []; frame: [ServiceFrame] }> {
  /** Rises with each stream. */
  generation = 0;
  leaseMs = 0;
  private readonly client: SteeringServiceClient;
  private readonly metadata = new grpc.Metadata();
  private readonly unanswered = new Map<number, (answer?: ServiceFrame) => void>();
  private stream?: ReturnType<SteeringServiceClient["connect"]>;
  private lastNumber = 0;

  constructor(address: string, token: string) {
    super();
    // These options must match those of the "generate" script.
    const definition = loadSync("steerq/v1/steering.proto", {
      includeDirs: [PROTOS],
      longs: Number,
      enums: String,
      defaults: true,
      oneofs: true,
    });
    const { steerq } = grpc.loadPackageDefinition(definition) as unknown as ProtoGrpcType;
    // Plain text suits a server on this machine. Use createSsl() for any other.
    this.client = new steerq.v1.SteeringService(address, grpc.credentials.createInsecure(), {
      "grpc.keepalive_time_ms": 5000,
      "grpc.keepalive_timeout_ms": 5000,
      "grpc.max_reconnect_backoff_ms": 1000,
    });
    this.metadata.set("authorization", `Bearer ${token}`);
  }

  /** Keeps a stream open. Throws if the token is refused. */
  async stayConnected(): Promise<never> {
    for (;;) {
      const status = await this.readStream();
      if (HOPELESS.includes(status.code)) throw new Error(status.details);
      if (this.stream) {
        this.stream = undefined;
        this.emit("down");
      }
      for (const resolve of this.unanswered.values()) resolve();
      this.unanswered.clear();
      await sleep(100 + Math.random() * 400);
    }
  }

  /** Sends a frame. Resolves with its reply or refusal, or with nothing if the stream ends first. */
  request(frame: RuntimeFrame): Promise<ServiceFrame | undefined> {
    return new Promise((resolve) => {
      if (!this.stream) return resolve(undefined);
      const number = ++this.lastNumber;
      this.unanswered.set(number, resolve);
      this.stream.write({ frames: [{ ...frame, number }] });
    });
  }

  private readStream(): Promise<grpc.StatusObject> {
    const stream = this.client.connect(this.metadata);
    let earlierParts: Message[] = [];
    stream.on("data", ({ frames }: { frames: ServiceFrame[] }) => {
      for (const part of frames) {
        const frame = { ...part, messages: [...earlierParts, ...part.messages] };
        earlierParts = part.more ? frame.messages : [];
        if (frame.welcome) {
          const { seconds, nanos } = frame.welcome.lease!;
          this.leaseMs = seconds * 1000 + nanos / 1e6;
          this.stream = stream;
          this.generation++;
          this.emit("up");
        } else if (!part.more) {
          this.emit("frame", frame);
          this.unanswered.get(frame.number)?.(frame);
          this.unanswered.delete(frame.number);
        }
      }
    });
    stream.on("error", () => {}); // "status" follows, with the same news.
    return new Promise((resolve) => stream.on("status", resolve));
  }
}
