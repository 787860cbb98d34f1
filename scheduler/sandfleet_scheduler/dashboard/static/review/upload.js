// What is in an upload: a file's text, or the files of an archive.

import { request } from "../api.js";
import { h, patch } from "../dom.js";
import { bytes, count, lineCount, plain, plural, sentence } from "../format.js";
import { code, fold, note } from "../parts/basics.js";
import { downloadButton, fileName } from "../parts/download.js";
import { members, UnreadableArchive } from "./tar.js";

const WINDOW = 1 << 20;
const LONGEST_TEXT = 1 << 19;
const ENTRIES_AT_ONCE = 500;

/** Returns `read(offset, size)`, which fetches a window at a time. */
function reader(route, signal) {
  let kept;
  return async (offset, size) => {
    let window = kept;
    if (!window || offset < window.offset || offset + size > window.offset + WINDOW) {
      const response = await request(route, { offset, size: WINDOW, signal });
      kept = window = { offset, data: new Uint8Array(await response.arrayBuffer()) };
    }
    return window.data.subarray(offset - window.offset, offset - window.offset + size);
  };
}

const problem = (text, ...more) => h("p.note.bad", { role: "alert" }, sentence(text), more);

function fileText(read, offset, size = Infinity) {
  const place = h("div", h("p.note", "Loading…"));
  function draw(data) {
    const shown = data.subarray(0, LONGEST_TEXT);
    if (!data.length) return note("neutral", "it is empty");
    if (shown.includes(0)) return note("warn", "it is not text, so download the upload to see what it is");
    const text = new TextDecoder("utf-8", { ignoreBOM: true }).decode(shown);
    return [
      data.length > shown.length && note("warn", `this is only its first ${bytes(LONGEST_TEXT)}; download the upload for the rest`),
      code(text),
      h("p.extent", lineCount(text)), // or blank lines could hide the rest below the edge of its box
    ];
  }
  read(offset, Math.min(size, LONGEST_TEXT + 1))
    .then(draw, (error) => problem(error.message))
    .then((content) => place.replaceChildren(...[content].flat().filter(Boolean)));
  return place;
}

function entry(read, { path, kind, target, size, offset, executable }) {
  const name = h("span.mono", plain(path));
  if (kind !== "file") return h("div.entry", name, h("span.faint", kind, target !== null && ` to ${plain(target)}`));
  return fold([name, h("span.faint", bytes(size), executable && ", executable")], () => fileText(read, offset, size));
}

function archive(read) {
  const [list, end] = [h("div"), h("div", h("p.note", "Loading…"))];
  const all = members(read);
  let [shown, busy] = [0, false];

  async function more() {
    if (busy) return;
    busy = true;
    try {
      for (const goal = shown + ENTRIES_AT_ONCE; shown < goal; shown += 1) {
        const { done, value } = await all.next();
        if (done) return patch(end, h("p.entry.faint", `${plural(shown, "item")} in all`));
        list.append(entry(read, value));
      }
      patch(end, h("p.note.warn", `These are only the first ${count(shown)}. `, h("button.small", { onclick: more }, "Show more")));
    } catch (error) {
      const advice = error instanceof UnreadableArchive ? "Download it to see all that it has." : "Close it and open it again.";
      patch(end, problem(`this list is not complete: ${error.message}`, " ", advice));
    } finally {
      busy = false;
    }
  }

  more();
  return [list, end];
}

/** `path` is the route of the job or sandbox that reads `source`. */
export function upload(path, source, name, isArchive, signal) {
  const route = `${path}/uploads/${source.replace("upload:", "")}`;
  const read = reader(route, signal);
  const saved = fileName(isArchive ? `${name.replace(/^\.$/, "input")}.tar` : name);
  return [
    h("div.entry", h("span.mono.faint.clipped", { title: source }, source), h("div.actions", downloadButton("Download", saved, route, {}))),
    isArchive ? archive(read) : fileText(read, 0),
  ];
}
