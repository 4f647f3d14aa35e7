// What is being written. Its text outlasts a reload.

export class Draft {
  attachments = [];
  #key;

  constructor(sessionId) {
    this.#key = `steerq.draft.${sessionId}`;
    this.content = sessionStorage.getItem(this.#key) ?? "";
  }

  get isEmpty() {
    return !this.content.trim() && !this.attachments.length;
  }

  write(content) {
    this.content = content;
    try {
      if (content) sessionStorage.setItem(this.#key, content);
      else sessionStorage.removeItem(this.#key);
    } catch {
      // Too large to keep. It is still in the box.
    }
  }

  take() {
    const { content, attachments } = this;
    this.write("");
    this.attachments = [];
    return { content, attachments };
  }

  /** Puts a message ahead of whatever has been written since. */
  putBack({ content = "", attachments = [] }) {
    this.write([content, this.content].filter(Boolean).join("\n\n"));
    this.attachments = [...attachments, ...this.attachments];
  }
}
