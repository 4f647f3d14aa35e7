// The Connect protocol, in JSON. The token lasts as long as the tab, and goes only in a header.

const TOKEN = "steerq.token";
const END_OF_STREAM = 2;
const ENVELOPE_BYTES = 5;
const CALL_TIMEOUT_MS = 20_000;
const RETRY_DELAYS_MS = [200, 800];

export const signedOut = new EventTarget();
export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));

export function setToken(token) {
  sessionStorage.clear(); // Drafts are the previous caller's.
  if (token) sessionStorage.setItem(TOKEN, token);
}

export class ApiError extends Error {
  constructor(reason, message = reason) {
    super(message);
    this.reason = reason;
  }

  /** Trying again may work. A change that failed like this may have taken effect. */
  get isTransient() {
    return ["UNREACHABLE", "UNAVAILABLE", "OVERLOADED"].includes(this.reason);
  }
}

export function randomId(bytes = 16) {
  const random = crypto.getRandomValues(new Uint8Array(bytes));
  return Array.from(random, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/** A unary RPC, such as "QueueService/GetSession". */
export async function call(method, request = {}) {
  try {
    const timeout = AbortSignal.timeout(CALL_TIMEOUT_MS);
    const response = await post(method, "application/json", JSON.stringify(request), timeout);
    return await response.json();
  } catch (error) {
    throw asApiError(error);
  }
}

/** A mutation. Its request id makes it safe to repeat. */
export async function change(method, request) {
  const repeatable = { requestId: randomId(), ...request };
  for (const delay of RETRY_DELAYS_MS) {
    try {
      return await call(method, repeatable);
    } catch (error) {
      if (!error.isTransient) throw error;
      await sleep(delay);
    }
  }
  return call(method, repeatable);
}

/** A streaming RPC: sends all the requests, then yields the replies. */
export async function* stream(method, requests, signal) {
  let reader;
  try {
    const body = new Blob(requests.map(envelope));
    reader = (await post(method, "application/connect+json", body, signal)).body.getReader();
    for await (const [flags, reply] of envelopes(reader)) {
      if (!(flags & END_OF_STREAM)) yield reply;
      else if (reply.error) throw refusal(reply.error);
      else return;
    }
  } catch (error) {
    throw asApiError(error);
  } finally {
    reader?.cancel().catch(() => {});
  }
}

async function post(method, contentType, body, signal) {
  const token = encodeURI(sessionStorage.getItem(TOKEN)); // A header cannot hold all that is pasted.
  const headers = { "content-type": contentType, authorization: `Bearer ${token}` };
  const response = await fetch(`steerq.v1.${method}`, { method: "POST", headers, body, signal });
  if (!response.ok) throw refusal(await response.json());
  return response;
}

function refusal({ message, details }) {
  const error = new ApiError(details?.[0].debug.reason, message);
  if (error.reason === "UNAUTHENTICATED") {
    signedOut.dispatchEvent(new CustomEvent("refused", { detail: error }));
  }
  return error;
}

const asApiError = (error) => (error instanceof ApiError ? error : new ApiError("UNREACHABLE"));

function envelope(request) {
  const json = new Blob([JSON.stringify(request)]);
  const head = new DataView(new ArrayBuffer(ENVELOPE_BYTES));
  head.setUint32(1, json.size);
  return new Blob([head, json]);
}

async function* envelopes(reader) {
  let buffer = new Uint8Array();
  async function take(count) {
    const chunks = [buffer];
    for (let size = buffer.length; size < count; size += chunks.at(-1).length) {
      const { done, value } = await reader.read();
      if (done) throw new ApiError("UNREACHABLE");
      chunks.push(value);
    }
    if (chunks.length > 1) buffer = new Uint8Array(await new Blob(chunks).arrayBuffer());
    const taken = buffer.slice(0, count);
    buffer = buffer.subarray(count);
    return taken;
  }
  for (;;) {
    const head = new DataView((await take(ENVELOPE_BYTES)).buffer);
    yield [head.getUint8(0), JSON.parse(new TextDecoder().decode(await take(head.getUint32(1))))];
  }
}
