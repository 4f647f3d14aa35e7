// The console's addresses. All are in the fragment, which a browser never sends.

export const SESSIONS = "#/";
export const SETTINGS = "#/settings";
export const sessionRoute = (id) => `#/session?${new URLSearchParams({ id })}`;

/** The id of the session that the address names, if it names one. */
export const routedSession = () => new URLSearchParams(location.hash.slice(1)).get("/session?id");

/** The token of a `#token=...&session=...` link, taken out of the address bar and the history. */
export function takeLinkedToken() {
  const link = new URLSearchParams(location.hash.slice(1));
  if (!link.has("token")) return null;
  const session = link.get("session");
  history.replaceState(null, "", session ? sessionRoute(session) : SESSIONS);
  return link.get("token");
}
