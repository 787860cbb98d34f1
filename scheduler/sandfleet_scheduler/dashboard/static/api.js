// Requests to the server.

import { session } from "./session.js";

const TRIES = 5;
// After this long, a connection may have died unnoticed. A quiet log gets a sign of life every 10 seconds.
const LONGEST_CALL = 60_000;
const LONGEST_SILENCE = 30_000;

export class Problem extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get passing() {
    return !this.status || this.status === 429 || this.status >= 500;
  }
}

export function query(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) => [values].flat().map((each) => [name, each]));
  const text = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

export async function request(path, options = {}) {
  for (let tries = 1; ; tries += 1) {
    try {
      return await requestOnce(path, options);
    } catch (error) {
      // A busy tenant's limits pass within moments. After that the page says what holds it up.
      if (error.status !== 429 || tries === TRIES || options.signal?.aborted) throw error;
      await new Promise((resolve) => setTimeout(resolve, 1000 * (1 + Math.random())));
    }
  }
}

async function requestOnce(path, { method = "GET", body, signal, ...parameters }) {
  const token = session.token;
  const response = await fetch(`../v1/${path}${query(parameters)}`, {
    method,
    signal,
    body: body && JSON.stringify(body),
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
    cache: "no-store",
  }).catch(() => {
    throw new Problem("the server cannot be reached");
  });
  if (response.ok) return response;
  const { detail = `the server answered ${response.status}` } = await response.json().catch(() => ({}));
  if (response.status === 401 && token === session.token) session.use(null, detail);
  throw new Problem(detail, response.status);
}

/** A signal that also aborts `milliseconds` after the last `renew`. */
function watchdog(milliseconds, signal) {
  const expired = new AbortController();
  let timer;
  const stop = () => clearTimeout(timer);
  function renew() {
    stop();
    timer = setTimeout(() => expired.abort(), milliseconds);
  }
  function explain(error) {
    if (expired.signal.aborted) return Object.assign(new Problem("the server does not answer"), { timedOut: true });
    return error instanceof Problem ? error : new Problem("the server broke off its answer");
  }
  renew();
  return { signal: AbortSignal.any([expired.signal, signal].filter(Boolean)), renew, stop, explain };
}

export async function call(path, options = {}) {
  const { signal, stop, explain } = watchdog(LONGEST_CALL, options.signal);
  try {
    return await (await request(path, { ...options, signal })).json();
  } catch (error) {
    throw explain(error);
  } finally {
    stop();
  }
}

/** The JSON lines of an answer, as they arrive. */
export async function* lines(path, options) {
  const { signal, renew, stop, explain } = watchdog(options.follow ? LONGEST_SILENCE : LONGEST_CALL, options.signal);
  try {
    const reader = (await request(path, { ...options, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk; !(chunk = await reader.read()).done; renew()) {
      const whole = chunk.value.split("\n");
      whole[0] = rest + whole[0];
      rest = whole.pop();
      yield* whole.map((line) => JSON.parse(line));
    }
  } catch (error) {
    throw explain(error);
  } finally {
    stop();
  }
}
