// Building and updating elements. Strings only ever become text nodes and attribute values.

export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("aria-") && value != null) element.setAttribute(name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

/** Replaces the children. Those that are false, null or empty are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

const shown = new WeakMap();

/**
 * Makes a container show `parts`, each a `[key, build, ...inputs]`. An element is built again only
 * when its inputs change, so selections survive; and focus stays on the same control, or one nearby.
 */
export function sync(container, parts) {
  const before = shown.get(container) ?? new Map();
  const focused = document.activeElement;
  const focusedAt = [...before.values()].findIndex(({ element }) => element.contains(focused));

  const after = new Map();
  for (const [key, build, ...inputs] of parts.filter(Boolean)) {
    const old = before.get(key);
    const isCurrent = old && inputs.every((input, at) => input === old.inputs[at]);
    after.set(key, isCurrent ? old : { inputs, element: build(...inputs) });
  }
  for (const [key, old] of before) if (after.get(key) !== old) old.element.remove();
  let next = container.firstElementChild;
  for (const { element } of after.values()) {
    if (element === next) next = next.nextElementSibling;
    else container.insertBefore(element, next);
  }
  shown.set(container, after);

  if (focusedAt >= 0 && document.activeElement !== focused) {
    const same = after.get([...before.keys()][focusedAt])?.element;
    const near = same ?? container.children[Math.min(focusedAt, after.size - 1)];
    const control =
      near?.querySelector(`[data-control="${focused.dataset.control}"]`) ??
      near?.querySelector("a, button") ??
      document.querySelector("[data-focus-home]");
    control?.focus();
  }
}
