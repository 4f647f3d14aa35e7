// What happened before the snapshot. ListMessages gives each final message and its place in its
// run; earlier events give each run's times and outcome.

import { call } from "../api.js";
import { watch } from "./watch.js";

const MESSAGES_A_PAGE = 100;
const EVENTS_A_PAGE = 500;
const MOST_PAGES_OF_EVENTS = 4;

export class History {
  #state;
  #signal;
  #pageTokens = { MESSAGE_STATE_DELIVERED: "", MESSAGE_STATE_FAILED: "" };
  #eventsUntil;
  #sinceSnapshot;

  /** For a state that has just had a snapshot. */
  constructor(state, signal) {
    this.#state = state;
    this.#signal = signal;
    this.#eventsUntil = state.revision;
    this.#sinceSnapshot = state.messages;
  }

  get hasEarlier() {
    return Object.keys(this.#pageTokens).length > 0 || this.#lacksEvents;
  }

  /** Adds the next page of messages to the state, with the events that describe their runs. */
  async loadEarlier() {
    const states = Object.keys(this.#pageTokens);
    const pages = await Promise.all(states.map((each) => this.#messages(each)));
    const more = pages.map((page, at) => [states[at], page.nextPageToken]);
    const messages = pages.flatMap((page) => page.messages ?? []);
    this.#add(messages, await this.#earlierRuns());
    this.#pageTokens = Object.fromEntries(more.filter(([, token]) => token));
    for (let page = 1; page < MOST_PAGES_OF_EVENTS && this.#lacksEvents; page++) {
      this.#add([], await this.#earlierRuns());
    }
  }

  get #lacksEvents() {
    return this.#eventsUntil > 0 && this.#state.timeline().some(({ run }) => !run.state);
  }

  #add(messages, runs) {
    // After another snapshot, these may be older than news that was skipped.
    if (this.#state.messages === this.#sinceSnapshot) this.#state.addPast(messages, runs);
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
  async #earlierRuns() {
    const runs = [];
    let until = this.#eventsUntil;
    const wanted = Math.max(0, until - EVENTS_A_PAGE);
    let from = wanted;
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
    this.#eventsUntil = until === wanted ? wanted : 0;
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
