// All that the page knows of one session. Only the server's updates change it, never the reply to
// a request, so a late reply cannot undo newer news.

const HANDED_OUT = ["CLAIMED", "INJECTED", "DELIVERED"];

export const stateOf = (message) => message.state.slice("MESSAGE_STATE_".length);
export const isEditable = (message) => !message.attempt;

const byPosition = (a, b) => (a.position ?? 0) - (b.position ?? 0);

// Sorts before any time, as runs that are known only by their messages are the oldest.
const startOf = ({ run }) => (run.startedAt ? Date.parse(run.startedAt) : 0);

export class SessionState {
  /** As in GetSession. Null until the first snapshot. */
  session = null;
  /** By id, final ones too: a late page of history must not revive what was dismissed. */
  messages = new Map();
  /** By id: the latest record of each run whose events were seen. */
  runs = new Map();

  get revision() {
    return Number(this.session.revision ?? 0);
  }

  apply({ snapshot, event, messages }) {
    if (snapshot) {
      this.session = snapshot.session;
      this.messages = new Map();
      this.runs = new Map();
    } else {
      const { revision, paused, capacity } = event;
      const { config, run } = { ...this.session, ...event };
      const live = run?.outcome ? undefined : run;
      this.session = { id: this.session.id, revision, paused, capacity, config, run: live };
    }
    const run = event?.run ?? this.session.run;
    if (run) this.runs.set(run.id, run);
    for (const message of messages) this.messages.set(message.id, message);
  }

  /** Adds what is older than anything that `apply` was given. */
  addPast(messages, runs) {
    for (const each of messages) if (!this.messages.has(each.id)) this.messages.set(each.id, each);
    for (const each of runs) if (!this.runs.has(each.id)) this.runs.set(each.id, each);
  }

  inState(...states) {
    const found = [...this.messages.values()].filter((each) => states.includes(stateOf(each)));
    return found.sort(byPosition);
  }

  /** Oldest first, each with its messages in their recorded places. */
  timeline() {
    const runs = new Map([...this.runs].map(([id, run]) => [id, { run, messages: [] }]));
    for (const message of this.inState(...HANDED_OUT)) {
      const id = message.runId;
      if (!runs.has(id)) runs.set(id, { run: { id }, messages: [] });
      runs.get(id).messages.push(message);
    }
    const index = (message) => message.index ?? Number.MAX_SAFE_INTEGER;
    for (const { messages } of runs.values()) {
      messages.sort((a, b) => (a.boundary ?? 0) - (b.boundary ?? 0) || index(a) - index(b));
    }
    return [...runs.values()].sort((a, b) => startOf(a) - startOf(b));
  }

  /** As ListSessions would give it, but for times that only the server knows. */
  summary() {
    const { run, paused } = this.session;
    const queue = this.inState("QUEUED");
    const hasTurn = queue.some((each) => each.sendNow || !(paused || each.held));
    return {
      session: this.session,
      queued: queue.length,
      held: queue.filter((each) => each.held).length,
      steering: this.inState("STEERING").length,
      parked: this.inState("PARKED").length,
      isReady: run ? Boolean(run.resumeOffered) : hasTurn,
    };
  }
}
