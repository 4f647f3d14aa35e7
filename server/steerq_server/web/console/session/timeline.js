// Runs, with their turns and steers in the places that were recorded for them.

import { h, sync } from "../dom.js";
import { duration, t, timeOf } from "../text.js";
import { button, chip, elapsed, icon, iconButton } from "../widgets.js";
import { attachments, content, marks, senderOf } from "./message.js";
import { stateOf } from "./state.js";

const NEAR_THE_END_PX = 48;
const SHORT_ID = 8;
const RUN_LOOKS = {
  RUNNING: ["live"],
  CLOSING: ["live"],
  STOPPING: ["live"],
  PAUSED: ["warn", "pause"],
  COMPLETED: ["good", "check"],
  ABORTED: ["neutral", "stop"],
  ENDED: ["neutral"],
};

export function timelineView(page) {
  const { state, outbox, caller } = page;
  const list = h("ol.timeline");
  const element = h("section.scroller", { tabindex: 0, "aria-label": t("timeline.title") }, list);

  // It stays at the end, unless the reader has scrolled up.
  let follows = true;
  let lastTop = 0;
  element.addEventListener("scroll", () => {
    const { scrollHeight, scrollTop, clientHeight } = element;
    if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX) follows = true;
    else if (scrollTop < lastTop) follows = false;
    lastTop = scrollTop;
  });
  const resizes = new ResizeObserver(() => follows && element.scrollTo(0, element.scrollHeight));
  resizes.observe(list);
  resizes.observe(element);

  function* parts() {
    let runs = state.timeline();
    if (page.hasEarlier) {
      // The oldest runs that are known may have their messages on the next page.
      runs = runs.slice(
        Math.max(
          0,
          runs.findIndex(({ messages }) => messages.length),
        ),
      );
      yield ["earlier", () => h("li.earlier", {}, button(t("timeline.earlier"), page.showEarlier))];
    }
    for (const { run, messages } of runs) {
      yield [`start ${run.id}`, runStart, run];
      let boundary = 0;
      for (const message of messages) {
        if (message.boundary > boundary) {
          boundary = message.boundary;
          yield [`boundary ${boundary} ${run.id}`, boundaryMark, boundary];
        }
        yield [message.id, recorded, message];
      }
      yield [`state ${run.id}`, runState, run];
    }
    for (const message of state.inState("STEERING")) yield [message.id, recorded, message];
    for (const item of outbox.pending)
      if (item.way !== "queue") yield [item.requestId, sending, item];
  }

  function recorded(message) {
    const kind = kindOf(message);
    const isWaiting = stateOf(message) === "STEERING";
    const remove = () => page.act("QueueService/Cancel", { messageId: message.id });
    return bubble(senderOf(message), message.payload, {
      kind,
      isWaiting,
      head: [h("time", { datetime: message.queuedAt }, timeOf(message.queuedAt)), marks(message)],
      progress: kind === "steer" && progress(message),
      control: isWaiting && page.mayAct && iconButton("close", t("queue.remove"), remove),
    });
  }

  const sending = ({ way, payload }) =>
    bubble(caller.subject, payload, {
      kind: way === "send" ? "turn" : way,
      isWaiting: true,
      progress: t("message.sending"),
    });

  function bubble(sender, payload, { kind, isWaiting, head, progress, control }) {
    const tone = { turn: "neutral", steer: "accent", interrupt: "bad" }[kind];
    return h(
      `li.message.${kind}.${isWaiting ? "waiting" : "placed"}`,
      {},
      h("span.avatar", { "aria-hidden": true }, [...sender][0].toUpperCase()),
      h(
        "article",
        {},
        h(
          "header",
          {},
          h("bdi", {}, sender),
          chip(t(`message.${kind}`), tone, kind !== "turn" && kind),
          head,
          h("span.progress", {}, progress),
          control,
        ),
        content(payload),
        attachments(payload, page.download),
      ),
    );
  }

  function draw() {
    const all = [...parts()];
    const invites = page.mayAct && !state.inState("QUEUED").length;
    sync(list, all.length || page.isLoadingHistory ? all : [["empty", empty, invites]]);
    element.setAttribute("aria-busy", page.isLoadingHistory);
  }

  return { element, draw };
}

function kindOf(message) {
  if (message.boundary || stateOf(message) === "STEERING") return "steer";
  return message.interrupt ? "interrupt" : "turn";
}

function progress(message) {
  if (stateOf(message) === "STEERING") return t("message.waiting");
  if (stateOf(message) === "CLAIMED") return t("message.claimed");
  const { index } = message;
  return [
    icon("check"),
    t(index === undefined ? "message.applied" : "message.appliedAt", { index }),
  ];
}

const runStart = ({ id, startedAt }) =>
  h(
    "li.run-start",
    {},
    h("b", {}, t("timeline.run")),
    h("code", { title: id }, id.replace(/^run_/, "").slice(0, SHORT_ID)),
    startedAt && h("time", { datetime: startedAt }, timeOf(startedAt)),
  );

const boundaryMark = (number) => h("li.boundary", {}, t("timeline.boundary", { number }));

function runState(run) {
  const {
    state = "RUN_STATE_ENDED",
    outcome,
    startedAt,
    stateSince,
    pauseReason,
    failureReason,
  } = run;
  const name = (outcome ?? state).replace(/^RUN_(OUTCOME|STATE)_/, "");
  const isLive = state !== "RUN_STATE_ENDED";
  const isPaused = name === "PAUSED";
  const [tone, symbol] = RUN_LOOKS[name] ?? ["bad", "close"];
  return h(
    `li.run-state.${tone}`,
    {},
    h("span.node", {}, symbol && icon(symbol)),
    h("b", {}, t(`run.${name}`)),
    isLive && elapsed(isPaused ? stateSince : startedAt),
    outcome && h("span", {}, duration(Date.parse(stateSince) - Date.parse(startedAt))),
    h("bdi", {}, outcome ? failureReason : pauseReason),
  );
}

const empty = (invites) =>
  h(
    "li.empty",
    {},
    icon("steer"),
    h("b", {}, t("timeline.empty")),
    invites && h("p", {}, t("timeline.emptyHint")),
  );
