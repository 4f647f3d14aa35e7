import { h } from "./dom.js";
import { explain, t } from "./text.js";
import { logo } from "./widgets.js";

export function signInPage(signIn, error) {
  const token = h("input.field", {
    id: "token",
    type: "password",
    autocomplete: "off",
    required: true,
    "data-focus-home": true,
  });
  function onsubmit(event) {
    event.preventDefault();
    signIn(token.value.trim());
  }
  return h(
    "main.sign-in",
    {},
    h(
      "form.card",
      { onsubmit },
      logo(),
      h("h1", {}, t("app.name")),
      h("p.muted", {}, t("signIn.lead")),
      h("label", { for: "token" }, t("signIn.token")),
      token,
      error && h("p.notice.bad", { role: "alert" }, explain(error)),
      h("button.button.primary", {}, t("signIn.title")),
      h("small", {}, t("signIn.hint"), " ", h("code", {}, t("signIn.command"))),
    ),
  );
}
