// Signs in, and shows the page that the address names.

import { call, hasToken, setToken, signedOut } from "./api.js";
import { fill, h } from "./dom.js";
import { routedSession, SESSIONS, SETTINGS, takeLinkedToken } from "./routes.js";
import { sessionPage } from "./session/page.js";
import { sessionsPage } from "./sessions.js";
import { settingsPage } from "./settings.js";
import { signInPage } from "./sign-in.js";
import { locale } from "./strings.js";
import { t } from "./text.js";
import { failure, iconButton, logo } from "./widgets.js";

let caller = null;
let visit = new AbortController();

/** Ends the work of the page that is shown, and gives the signal that will end the next one's. */
function leave() {
  visit.abort();
  visit = new AbortController();
  return visit.signal;
}

function show(title, ...elements) {
  document.title = t("app.title", { page: title });
  fill(document.body, elements);
  document.querySelector("[data-focus-home]")?.focus();
}

function signIn(token) {
  setToken(token);
  caller = null;
  route();
}

function signOut(error) {
  leave();
  setToken(null);
  caller = null;
  show(t("signIn.title"), signInPage(signIn, error));
}

async function route() {
  const linked = takeLinkedToken();
  if (linked) return signIn(linked);
  if (!hasToken()) return signOut();

  const signal = leave();
  const known = caller ?? (await call("SettingsService/GetCaller").catch((error) => error));
  if (signal.aborted) return;
  if (known instanceof Error) return show(t("signIn.title"), h("main", {}, failure(known, route)));
  caller = known;

  const session = routedSession();
  if (session) show(session, topBar(SESSIONS), sessionPage(session, caller, signal));
  else if (location.hash === SETTINGS)
    show(t("settings.title"), topBar(SETTINGS), settingsPage(caller));
  else show(t("sessions.title"), topBar(SESSIONS), sessionsPage(caller, signal));
}

function topBar(current) {
  const link = (href, key) => h("a", { href, "aria-current": href === current && "page" }, t(key));
  return h(
    "header.top-bar",
    {},
    h("span.brand", {}, logo(), h("span", {}, t("app.name"))),
    h(
      "nav",
      { "aria-label": t("app.navigation") },
      link(SESSIONS, "sessions.title"),
      link(SETTINGS, "settings.title"),
    ),
    h("span.caller", {}, h("bdi", {}, caller.subject), h("small", {}, t("app.caller", caller))),
    iconButton("signOut", t("app.signOut"), () => signOut()),
  );
}

document.documentElement.lang = locale;
signedOut.addEventListener("refused", (event) => signOut(event.detail));
addEventListener("hashchange", route);
route();
