// The composer's shortcuts, and their names on this platform.

import { t } from "./text.js";

const isApple = /Mac|iPhone|iPad/.test(navigator.platform);

export const ENTER = t("key.enter");
export const OTHER_ENTER = t(isApple ? "key.commandEnter" : "key.controlEnter");
export const ALT_ENTER = t(isApple ? "key.optionEnter" : "key.altEnter");

// Safari ends a composition before the key that confirms it, which it marks only with this code.
const IME_KEY_CODE = 229;

export const isComposing = (event) => event.isComposing || event.keyCode === IME_KEY_CODE;

/** Which of the three shortcuts a keydown is, if any. */
export function shortcutOf(event) {
  if (event.key !== "Enter" || event.shiftKey) return null;
  if (event.altKey) return ALT_ENTER;
  return event.ctrlKey || event.metaKey ? OTHER_ENTER : ENTER;
}
