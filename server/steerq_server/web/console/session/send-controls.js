// Stop, or Send with the three ways to send during a run.

import { h } from "../dom.js";
import { ALT_ENTER, ENTER, OTHER_ENTER } from "../keys.js";
import { t } from "../text.js";
import { button, icon, iconButton } from "../widgets.js";

/** The ways to send by shortcut, when Enter does `first`. */
export function waysFor(first) {
  const other = { steer: "queue", queue: "steer" }[first];
  return other
    ? { [ENTER]: first, [OTHER_ENTER]: other, [ALT_ENTER]: "interrupt" }
    : { [ENTER]: first };
}

export function stopButton(stop, isStopping) {
  const element = button(t("composer.stop"), stop, { symbol: "stop", look: "strong" });
  element.setAttribute("aria-disabled", isStopping);
  return h("div.send", {}, element);
}

export function sendButton(first, hasText, send) {
  const label = t(first === "save" ? "composer.save" : "composer.send");
  const main = button(label, () => send(first), {
    symbol: first === "save" ? "check" : "up",
    look: "primary",
  });
  main.setAttribute("aria-disabled", !hasText);
  const ways = Object.entries(waysFor(first));
  if (ways.length === 1) return h("div.send", {}, main);

  const way = ([keys, name]) =>
    h(
      "button",
      { type: "button", onclick: () => send(name) },
      icon(name),
      h("span", {}, h("b", {}, t(`composer.${name}`)), h("small", {}, t(`composer.${name}.hint`))),
      h("kbd", {}, keys),
    );
  const menu = h("div.ways", { role: "group", "aria-label": t("composer.ways") }, ways.map(way));

  // A finger cannot hover, so the arrow opens the menu too.
  const arrow = iconButton("more", t("composer.ways"), (event) =>
    open(menu.hidden || event.pointerType === "mouse"),
  );
  function open(isOpen) {
    menu.hidden = !isOpen;
    arrow.setAttribute("aria-expanded", isOpen);
  }
  const onMouse = (isOpen) => (event) => event.pointerType === "mouse" && open(isOpen);
  const element = h(
    "div.send.split",
    {
      onpointerenter: onMouse(true),
      onpointerleave: onMouse(false),
      onfocusin: (event) => event.target.matches(":focus-visible") && open(true),
      onfocusout: (event) =>
        event.relatedTarget && !element.contains(event.relatedTarget) && open(false),
      onkeydown: (event) => event.key === "Escape" && open(false),
    },
    main,
    arrow,
    menu,
  );
  open(false);
  return Object.assign(element, { closeMenu: () => open(false) });
}
