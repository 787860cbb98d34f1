// A job's log, followed live. It goes on from its cursor after any break.

import { lines } from "../api.js";
import { h, patch } from "../dom.js";
import { sentence } from "../format.js";
import { pause, refresh } from "../live.js";
import { pulse } from "../pulse.js";
import { card } from "./basics.js";
import { downloadButton } from "./download.js";
import { Terminal } from "./terminal.js";

function decodeBase64(text) {
  const binary = atob(text);
  const data = new Uint8Array(binary.length);
  for (let place = 0; place < binary.length; place++) data[place] = binary.charCodeAt(place);
  return data;
}

/** A browser has few connections for all its tabs, so a hidden one gives its own up. */
function whileShown(signal) {
  const shown = new AbortController();
  const stop = () => shown.abort();
  document.addEventListener("visibilitychange", stop, { signal: shown.signal });
  signal.addEventListener("abort", stop, { signal: shown.signal });
  return shown;
}

async function* follow(id, attempt, signal) {
  let cursor;
  while (!signal.aborted) {
    const shown = whileShown(signal);
    try {
      if (document.hidden) await pause(0, signal);
      for await (const event of lines(`jobs/${id}/logs`, { follow: true, attempt, cursor, signal: shown.signal })) {
        cursor = event.cursor;
        yield event;
        if (event.stream === "end") return;
      }
    } catch (error) {
      if (error.passing === false) throw error;
    } finally {
      shown.abort();
    }
    yield { stream: "break" };
    await pause(1000, signal);
  }
}

/** Without `attempt`, it starts at the latest and goes on through later ones. */
export function log(id, attempt, signal) {
  const terminal = new Terminal();
  const [status, tools] = [h("span.faint", "Connecting…"), h("div.actions")];
  const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  const button = (stream, number) =>
    downloadButton(`↓ ${stream}`, `${id}.${stream}.txt`, `jobs/${id}/logs`, { stream, attempt: number });

  function take({ stream, data }) {
    if (stream === "notice") terminal.write(stream, `${new TextDecoder().decode(decodeBase64(data)).trimEnd()}\n`);
    else if (stream in decoders) terminal.write(stream, decoders[stream].decode(decodeBase64(data), { stream: true }));
    else if (stream === "end") for (const name in decoders) terminal.write(name, decoders[name].decode());
  }

  let state = "Connecting…";
  function showState() {
    const text = state && pulse.silent ? "No answer from the server" : state;
    patch(status, [text, terminal.cut && "Shortened; a download has all of it"].filter(Boolean).join(" · "));
  }
  pulse.addEventListener("change", showState, { signal });

  (async () => {
    let shown;
    for await (const event of follow(id, attempt, signal)) {
      if (event.attempt && event.attempt !== shown) {
        shown = event.attempt;
        terminal.endLines();
        patch(tools, Object.keys(decoders).map((stream) => button(stream, shown)));
      }
      take(event);
      state = { end: "", break: "Reconnecting…" }[event.stream] ?? "Live";
      showState();
    }
    terminal.element.classList.add("ended");
    if (!signal.aborted) refresh();
  })().catch((error) => {
    state = sentence(error.message);
    showState();
  });

  return card([attempt ? `Log of attempt ${attempt}` : "Log", status, tools], terminal.element);
}
