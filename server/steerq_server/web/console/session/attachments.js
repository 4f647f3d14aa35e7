// Files to and from the server.

import { stream } from "../api.js";
import { h } from "../dom.js";

// A multiple of three, so that the base64 of a whole file can be cut at a chunk's end.
const CHUNK_BYTES = 3 * 2 ** 16;
const CHUNK_CHARACTERS = (CHUNK_BYTES / 3) * 4;

export async function upload(sessionId, file) {
  const requests = [
    { header: { sessionId, name: file.name, mimeType: file.type, sizeBytes: file.size } },
  ];
  const encoded = await toBase64(file);
  for (let at = 0; at < encoded.length; at += CHUNK_CHARACTERS) {
    requests.push({ chunk: encoded.slice(at, at + CHUNK_CHARACTERS) });
  }
  for await (const { attachment } of stream("QueueService/UploadAttachment", requests)) {
    return attachment;
  }
}

export async function fetchFile(sessionId, { uploadId, name, mimeType }) {
  const parts = [];
  for await (const { chunk } of stream("QueueService/DownloadAttachment", [
    { sessionId, uploadId },
  ])) {
    if (chunk) parts.push(Uint8Array.from(atob(chunk), (character) => character.charCodeAt(0)));
  }
  return new File(parts, name, { type: mimeType });
}

/** Whatever type it claims, the browser is given plain bytes to save, which it never renders. */
export async function download(sessionId, attachment) {
  const file = await fetchFile(sessionId, { ...attachment, mimeType: "application/octet-stream" });
  const href = URL.createObjectURL(file);
  h("a", { href, download: attachment.name }).click();
  URL.revokeObjectURL(href);
}

function toBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(";base64,")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
