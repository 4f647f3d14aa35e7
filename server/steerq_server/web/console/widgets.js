// Small parts that every page uses.

import { h } from "./dom.js";
import { duration, explain, t } from "./text.js";

const SVG = "http://www.w3.org/2000/svg";
const NOTICE_MS = 8000;
const ICONS = {
  alert: "M12 8v5m0 3.5v.01M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18",
  attach:
    "m19 11-7 7a4.6 4.6 0 0 1-6.5-6.5L13 4a3.1 3.1 0 0 1 4.4 4.4l-7.4 7.4a1.55 1.55 0 0 1-2.2-2.2L14.5 7",
  back: "m14 6-6 6 6 6",
  check: "m5 12.5 4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6 6 18",
  down: "M12 5v14m-6-6 6 6 6-6",
  edit: "M4 20l1-4L16.5 4.5a2.1 2.1 0 0 1 3 3L8 19zM14.5 6.5l3 3",
  file: "M14 3H7a2 2 0 0 0-2 2v14a2 2 0 0 0 2 2h10a2 2 0 0 0 2-2V8zm0 0v5h5",
  interrupt: "M13 3 5 14h6l-1 7 9-11h-6z",
  lock: "M8 11V8a4 4 0 0 1 8 0v3M6 11h12v9H6z",
  merge: "M12 4v7c0 4-6 4-6 9m6-9c0 4 6 4 6 9M8 8l4-4 4 4",
  more: "m6 15 6-6 6 6",
  pause: "M9 6v12M15 6v12",
  play: "M8 5v14l11-7z",
  plus: "M12 5v14M5 12h14",
  queue: "M4 7h16M4 12h16M4 17h9",
  retry: "M4 5v5h5M4.5 10A8 8 0 1 1 5 16",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14m5 12 4 4",
  signOut: "M10 4H5v16h5m5-12 4 4-4 4m4-4H10",
  steer: "M5 20v-5a6 6 0 0 1 6-6h9m-5-5 5 5-5 5",
  stop: "M7 7h10v10H7z",
  up: "M12 19V5m-6 6 6-6 6 6",
};

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", ICONS[name]);
  return svg;
}

// A first click often puts another control under the pointer, as Send does Stop.
const onFirstClick = (action) => (event) => event.detail > 1 || action(event);

export function button(label, action, { symbol, look = "plain" } = {}) {
  const attributes = { type: "button", onclick: onFirstClick(action), "data-control": symbol };
  return h(`button.button.${look}`, attributes, symbol && icon(symbol), label);
}

/** One that is not `enabled` can still hold the focus, as when its row has just moved to the top. */
export function iconButton(symbol, label, action, enabled = true) {
  const attributes = {
    type: "button",
    title: label,
    "aria-label": label,
    "aria-disabled": !enabled,
    "data-control": symbol,
    onclick: onFirstClick((event) => enabled && action(event)),
  };
  return h("button.icon-button", attributes, icon(symbol));
}

export const chip = (text, tone = "neutral", symbol = null) =>
  h(`span.chip.${tone}`, {}, symbol && icon(symbol), text);

export const logo = () => h("img.logo", { src: "console/logo.svg", alt: "" });

/** The time since a timestamp, which keeps counting. */
export const elapsed = (since) => count(h("span.elapsed", { "data-since": since, role: "timer" }));

function count(element) {
  element.textContent = duration(Date.now() - Date.parse(element.dataset.since));
  return element;
}

setInterval(() => document.querySelectorAll("[data-since]").forEach(count), 1000);

export const failure = (error, retry) =>
  h(
    "div.empty",
    { role: "alert" },
    icon("alert"),
    h("p", {}, explain(error)),
    retry && button(t("app.tryAgain"), retry),
  );

/** A line that tells what just happened. An error stays until it is cleared. */
export function noticeLine() {
  const element = h("p.notice", { role: "status" });
  let timer;
  const clear = () => element.replaceChildren();
  function show(text, tone) {
    clearTimeout(timer);
    element.className = `notice ${tone}`;
    element.replaceChildren(icon(tone === "good" ? "check" : "alert"), text);
    if (tone !== "bad") timer = setTimeout(clear, NOTICE_MS);
  }
  return { element, show, clear };
}
