// What is being written. With a key, its text outlasts a reload.

export class Draft {
  attachments = [];
  #key;
  #returned = "";

  constructor(key = null) {
    this.#key = key;
    this.content = (key && sessionStorage.getItem(key)) ?? "";
  }

  get isEmpty() {
    return !this.content.trim() && !this.attachments.length;
  }

  write(content) {
    this.content = content;
    if (!this.#key) return;
    try {
      sessionStorage.setItem(this.#key, content);
    } catch {
      sessionStorage.removeItem(this.#key); // Too large to keep. It is still in the box.
    }
  }

  take() {
    const { content, attachments } = this;
    this.write("");
    this.attachments = [];
    this.#returned = "";
    return { content, attachments };
  }

  /** Puts a message after those put back before it, and ahead of what has been written since. */
  putBack({ content = "", attachments = [] }) {
    const join = (...texts) => texts.filter(Boolean).join("\n\n");
    const earlier = this.content.startsWith(this.#returned) ? this.#returned : "";
    const since = this.content.slice(earlier.length).replace(/^\n\n/, "");
    this.#returned = join(earlier, content);
    this.write(join(this.#returned, since));
    this.attachments = [...attachments, ...this.attachments];
  }
}
