// Words from the catalogue, and numbers and times as the locale writes them.

import { locale, strings } from "./strings.js";

const plurals = new Intl.PluralRules(locale);
const numbers = new Intl.NumberFormat(locale);
const clock = new Intl.DateTimeFormat(locale, { timeStyle: "short" });
const calendar = new Intl.DateTimeFormat(locale, { dateStyle: "medium", timeStyle: "short" });
const inUnit = (unit, unitDisplay) =>
  new Intl.NumberFormat(locale, { style: "unit", unit, unitDisplay, maximumFractionDigits: 1 });

const SPANS = Object.entries({ day: 86400, hour: 3600, minute: 60, second: 1 }).map(
  ([unit, seconds]) => ({ seconds, format: inUnit(unit, "narrow").format }),
);

export function t(key, values = {}) {
  const entry = strings[key];
  const template = entry.other ? (entry[plurals.select(values.count)] ?? entry.other) : entry;
  return template.replace(/\{(\w+)\}/g, (_, name) =>
    typeof values[name] === "number" ? numbers.format(values[name]) : values[name],
  );
}

export const explain = (error) => strings[`error.${error.reason}`] ?? error.message;

export function timeOf(timestamp) {
  const time = new Date(timestamp);
  return (time.toDateString() === new Date().toDateString() ? clock : calendar).format(time);
}

export function duration(milliseconds) {
  const total = Math.max(0, Math.floor(milliseconds / 1000));
  const largest = SPANS.findIndex((span) => total >= span.seconds || span.seconds === 1);
  const [major, minor] = SPANS.slice(largest);
  const first = major.format(Math.floor(total / major.seconds));
  if (!minor) return first;
  return `${first} ${minor.format(Math.floor((total % major.seconds) / minor.seconds))}`;
}

export function fileSize(bytes) {
  if (bytes < 1e3) return inUnit("byte", "long").format(bytes);
  if (bytes < 1e6) return inUnit("kilobyte", "short").format(bytes / 1e3);
  return inUnit("megabyte", "short").format(bytes / 1e6);
}
