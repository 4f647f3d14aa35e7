// What happened before the snapshot. ListMessages gives each final message and its place in its
// run; earlier events give each run's times and outcome.

import { call } from "../api.js";
import { watch } from "./watch.js";

const MESSAGES_A_PAGE = 100;
const EVENTS_A_PAGE = 500;

export class History {
  #state;
  #signal;
  #pageTokens = { MESSAGE_STATE_DELIVERED: "", MESSAGE_STATE_FAILED: "" };
  #eventsUntil;

  /** For a state that has just had a snapshot. */
  constructor(state, signal) {
    this.#state = state;
    this.#signal = signal;
    this.#eventsUntil = state.revision;
  }

  get hasEarlier() {
    return Object.keys(this.#pageTokens).length > 0;
  }

  /** Adds the next page to the state, whole or not at all. */
  async loadEarlier() {
    const from = Math.max(0, this.#eventsUntil - EVENTS_A_PAGE);
    const states = Object.keys(this.#pageTokens);
    const [runs, ...pages] = await Promise.all([
      this.#retainedRuns(from, this.#eventsUntil),
      ...states.map((each) => this.#messages(each)),
    ]);
    const more = pages.map((page, at) => [states[at], page.nextPageToken]);
    this.#pageTokens = Object.fromEntries(more.filter(([, token]) => token));
    this.#eventsUntil = from;
    this.#state.addPast(pages.flatMap((page) => page.messages ?? []), runs);
  }

  #messages(state) {
    return call("QueueService/ListMessages", {
      sessionId: this.#state.session.id,
      states: [state],
      newestFirst: true,
      pageSize: MESSAGES_A_PAGE,
      pageToken: this.#pageTokens[state],
    });
  }

  /** Newest record first. If the range begins past retention, bisects for the part that is left. */
  async #retainedRuns(from, until) {
    const runs = [];
    let gone = from - 1;
    while (from < until) {
      const found = await this.#runs(from, until);
      if (found) {
        runs.push(...found);
        until = from;
      } else {
        gone = from;
      }
      from = Math.ceil((gone + until) / 2);
    }
    return runs;
  }

  async #runs(from, until) {
    const runs = [];
    for await (const updates of watch(this.#state.session.id, from, this.#signal)) {
      for (const { event } of updates) {
        if (!event) return null;
        if (event.run) runs.unshift(event.run);
        if (Number(event.revision) >= until) return runs;
      }
    }
  }
}
