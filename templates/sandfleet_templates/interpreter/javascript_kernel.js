// Runs JavaScript or TypeScript cells in the REPL mode of Node's inspector. Unlike `node:repl`, that mode lets
// a cell declare a `const` again, and can end a loop that began after an `await`.
(() => {
  "use strict";
  // A cell may declare any of these names for itself.
  const { Atomics, Boolean, Buffer, console, Error, Object, process, Promise, require, String } = globalThis;
  const fs = require("fs");
  const { Session } = require("inspector");
  const { inspect, types } = require("util");
  const { Worker } = require("worker_threads");
  const { stringify } = JSON;

  const ATOMIC = 4000; // a pipe never mixes a write of up to 4096 bytes with another's
  const LONGEST_ERROR = 512 * 1024;
  const MOST_CAUSES = 8;
  const INTERRUPTED = ["Interrupted", "the cell was interrupted", "Interrupted: the cell was interrupted\n"];
  const UNPRINTABLE = ["Error", "what was thrown cannot be shown", "Error: what was thrown cannot be shown\n"];

  // The thread that reads requests, and so still hears of an interrupt while the main one is in a loop.
  function relay() {
    const { parentPort, workerData: { fd, heard } } = require("worker_threads");
    const session = new (require("inspector").Session)();
    session.connectToMainThread();
    const input = new (require("net").Socket)({ fd, writable: false });
    require("readline").createInterface({ input }).on("line", (line) => {
      const request = JSON.parse(line);
      Atomics.store(heard, 0, 0);
      parentPort.postMessage(request);
      if (request.interrupt && Atomics.wait(heard, 0, 0, 500) === "timed-out") {
        session.post("Runtime.terminateExecution");
      }
    });
  }

  delete process.env.SANDFLEET_KERNEL;
  process.execArgv = [];
  const isTypeScript = process.argv.splice(1).includes("typescript");
  const { PATH } = process.env;
  const esbuild = (options, input) =>
    require("child_process").spawnSync("esbuild", options, { input, env: { PATH }, encoding: "utf8", maxBuffer: Infinity });
  if (isTypeScript && esbuild(["--version"]).error) {
    console.error("esbuild was not found");
    process.exit(127);
  }
  // Its own copies of the standard three. A cell reads nothing, and may close the others.
  const [requests, stdout, stderr] = [0, 1, 2].map((fd) => fs.openSync(`/proc/self/fd/${fd}`, fd ? "w" : "r"));
  fs.closeSync(0);
  fs.openSync("/dev/null", "r");
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);

  let mark, cwd, given = {}, current = null;

  function send(fd, ...fields) {
    const message = Buffer.from(`\x02${fields.map((field) => stringify(field)).join("\t")}\x03`);
    for (let start = 0; start < message.length; start += ATOMIC) {
      fs.writeSync(fd, Buffer.concat([mark, message.subarray(start, start + ATOMIC), Buffer.from("\n")]));
    }
  }

  function asText(value) {
    if (types.isUint8Array(value)) return Buffer.from(value).toString("base64");
    return typeof value === "string" ? value : (stringify(value) ?? "null");
  }

  globalThis.display = (data) => {
    const isValid = data && typeof data === "object" && Object.keys(data).every((key) => key.includes("/"));
    if (!isValid) throw new TypeError('display takes values by media type, such as {"text/html": "<b>1</b>"}');
    send(stdout, "display", ...Object.entries(data).flatMap(([type, value]) => [type, asText(value)]));
  };

  const isError = (value) => types.isNativeError(value) || value instanceof Error;

  // With its causes, which are all that tells one "fetch failed" from another.
  function stackOf(error, causes) {
    if (!isError(error)) return inspect(error);
    const lines = String(error.stack).split("\n");
    const ours = lines.findIndex((line) => /^ +at .*\(node:inspector:/.test(line));
    const cause = error.cause ?? error.errors?.[0];
    const more = causes && cause !== undefined ? [`Caused by: ${stackOf(cause, causes - 1)}`] : [];
    return [...(ours < 0 ? lines : lines.slice(0, ours)), ...more].join("\n");
  }

  function describe(error) {
    if (!isError(error)) {
      return ["Error", inspect(error), `Uncaught ${inspect(error)}\n`];
    }
    const stack = stackOf(error, MOST_CAUSES);
    const half = LONGEST_ERROR / 2;
    return [String(error.name), String(error.message), `${stack}\n`].map((text) =>
      text.length > LONGEST_ERROR ? text.slice(0, half) + text.slice(-half) : text);
  }

  function setVariables(values) {
    for (const [name, value] of values) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
  }

  // Only what has changed since the last cell is set, so that the cells' own changes stay.
  function enter(cell) {
    // It may have been started in a folder that its user could not enter by its path.
    if (cell.cwd !== cwd && fs.readlinkSync("/proc/self/cwd") !== require("path").resolve(cell.cwd)) {
      fs.mkdirSync(cell.cwd, { recursive: true });
      process.chdir(cell.cwd);
    }
    cwd = cell.cwd;
    const now = { HOSTNAME: require("os").hostname(), ...cell.env };
    const changed = Object.keys({ ...given, ...now }).filter((name) => given[name] !== now[name]);
    setVariables(changed.map((name) => [name, now[name]]));
    given = now;
    cell.hidden = Object.keys(cell.cell_env).map((name) => [name, process.env[name]]);
    setVariables(Object.entries(cell.cell_env));
  }

  function finish(cell, error = []) {
    if (cell !== current) return;
    setVariables(cell.hidden ?? []);
    send(stderr, "end");
    send(stdout, "end", ...error);
    current = null; // last, so that the next interrupt does it all again if this was terminated
  }

  const session = new Session();
  session.connect();
  const box = (globalThis[Symbol.for("sandfleet")] = {});
  let boxId;
  session.post("Runtime.evaluate", { expression: 'globalThis[Symbol.for("sandfleet")]' }, (_, answer) => {
    boxId = answer.result.objectId;
  });
  delete globalThis[Symbol.for("sandfleet")];

  // From the inspector's description of a value to the value.
  function take({ objectId, value, unserializableValue }) {
    const functionDeclaration = "function (value) { this.value = value; }";
    const given = [{ objectId, value, unserializableValue }];
    session.post("Runtime.callFunctionOn", { objectId: boxId, functionDeclaration, arguments: given });
    session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    const taken = box.value;
    delete box.value;
    return taken;
  }

  // Node serves no `import()` in what the inspector evaluates, so those calls go to a function of ours.
  // V8 tells which they are: only there is another reserved word a syntax error.
  Object.defineProperty(globalThis, "$mport", { value: (name, options) => import(name, options) });
  function compiles(text) {
    try {
      return Boolean(new (require("vm").Script)(`async () => {${text}\n}`));
    } catch {
      return false;
    }
  }
  function withImports(code) {
    const isCall = (at) => compiles(code) && !compiles(`${code.slice(0, at)}enum${code.slice(at + 6)}`);
    return code.replace(/\bimport(?=\s*\()/g, (word, at) => (isCall(at) ? "$mport" : word));
  }

  // A cell is no module, so `import` declarations become calls, and `export` is dropped. Lines keep their numbers.
  const MODULE_SYNTAX = new RegExp([
    /\bimport\b\s*(?:([\w$\s,*]*(?:\{[^{}]*\})?)\s*\bfrom\s*)?("[^"\n]*"|'[^'\n]*')(?:\s*(with)\s*(\{[^{}]*\}))?/,
    /\bexport\s+(?=(?:const|let|var|function|class|async)\b)|\bexport\s*\{[^{}]*\}(?!\s*from\b)/,
  ].map((each) => each.source).join("|"), "g");
  function asScript(text, names, source, keyword, attributes) {
    const breaks = text.replace(/[^\n]/g, "");
    if (!source) return breaks;
    const call = `await $mport(${source}${keyword ? `, { with: ${attributes} }` : ""})`;
    const [, first, all, listed] = /^\s*([\w$]+)?[\s,]*(?:\*\s*as\s+([\w$]+)|(\{[^]*\}))?/.exec(names ?? "");
    const members = listed?.replace(/\/\/.*/g, "").replace(/\s+as\s+/g, ": ");
    const targets = [first && `{ default: ${first} }`, all, members].filter(Boolean);
    const statement = targets.length ? `var ${targets.map((each) => `${each} = ${call}`).join(", ")}` : `void ${call}`;
    return `${statement.replace(/\n/g, " ")};${breaks}`;
  }
  function withoutModuleSyntax(code) {
    const marking = (marked) =>
      code.replace(MODULE_SYNTAX, (...match) => (match[5] === marked ? "enum " : "") + asScript(...match));
    if (code.search(MODULE_SYNTAX) < 0 || compiles(code)) return code;
    return code.replace(MODULE_SYNTAX, (...match) => (compiles(marking(match[5])) ? match[0] : asScript(...match)));
  }

  function withoutTypes(code, count) {
    // By default it drops the imports that only later cells use.
    const settings = stringify({ compilerOptions: { verbatimModuleSyntax: true } });
    const options = ["--loader=ts", `--sourcefile=<cell-${count}>`, `--tsconfig-raw=${settings}`, "--log-level=error"];
    const { error, signal, status, stdout: script, stderr: problems } = esbuild(options, code);
    if (signal) throw new Error("Execution was terminated");
    if (error || status) throw error ?? Object.assign(new SyntaxError(problems.trim()), { stack: problems });
    return script;
  }

  async function run(cell) {
    enter(cell);
    const code = isTypeScript ? withoutTypes(cell.code, cell.count) : cell.code;
    const expression = `${withImports(withoutModuleSyntax(code))}\n//# sourceURL=<cell-${cell.count}>`;
    const options = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    const { result, exceptionDetails } = await new Promise((resolve, reject) => {
      session.post("Runtime.evaluate", options, (error, answer) => (error ? reject(error) : resolve(answer)));
    });
    if (exceptionDetails) throw exceptionDetails.exception ? take(exceptionDetails.exception) : exceptionDetails.text;
    const last = take(result);
    const value = types.isPromise(last) ? await last : last;
    if (value !== undefined && cell === current) send(stdout, "value", "text/plain", inspect(value));
  }

  const heard = new Int32Array(new SharedArrayBuffer(4));
  const reader = new Worker(`(${relay})()`, { eval: true, execArgv: [], workerData: { fd: requests, heard } });
  reader.on("error", (error) => {
    console.error(error);
    process.exit(1);
  });
  reader.on("message", (request) => {
    if (request.interrupt) {
      Atomics.store(heard, 0, 1);
      Atomics.notify(heard, 0);
      if (current) finish(current, INTERRUPTED);
      return;
    }
    if (!mark) {
      mark = Buffer.from(request.mark);
      send(stdout, "ready");
    }
    current = request;
    run(request).then(
      () => finish(request),
      (error) => finish(request, /Execution was terminated/.test(error?.message) ? INTERRUPTED : describe(error)),
    ).catch(() => finish(request, UNPRINTABLE));
  });
  const { reallyExit } = process;
  process.reallyExit = (code) => {
    fs.closeSync(2); // or Node would say there that it waits for a debugger
    reallyExit(code);
  };
  process.on("SIGINT", () => {}); // it is meant for the programs that a cell has started
  // An error in a callback would otherwise end the kernel.
  for (const event of ["uncaughtException", "unhandledRejection"]) {
    process.on(event, (error) => console.error("Uncaught", error));
  }
})();
