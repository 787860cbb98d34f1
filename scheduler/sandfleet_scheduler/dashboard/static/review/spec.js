// All that a job, build or sandbox was submitted with. A field that has no view of its own is listed too, so none is hidden.

import { call } from "../api.js";
import { h } from "../dom.js";
import { command, duration, lineCount, mebibytes, plain, words } from "../format.js";
import { pause } from "../live.js";
import { code, facts, fold, foldedCard, idLink, note } from "../parts/basics.js";
import { session } from "../session.js";
import { upload } from "./upload.js";

const OPEN_AT_FIRST = 5;
const OFF_BY_DEFAULT = ["disk_only", "supersede", "delay", "keep_onbuild"];
const FIRST = ["command", "secrets", "network", "env", "volumes", "from", "webhook"];
const FLAGS = ["executable", "read_only", "checkout", "repository"];

const isSet = (value) => value !== null && value !== undefined && (typeof value !== "object" || Object.values(value).some(isSet));
const lines = (all) => h("ul.mono", all.map((line) => h("li", plain(line))));
const literal = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const pairsOf = (mapping) => Object.entries(mapping).filter(([, value]) => isSet(value));
// One with a line break is quoted, or it could pass for several.
const assignments = (mapping) => lines(Object.entries(mapping).map((pair) => pair.map((text) => (text.includes("\n") ? JSON.stringify(text) : text)).join("=")));

const VIEWS = {
  command: (given) => lines([command(given)]),
  env: assignments,
  args: assignments,
  labels: assignments,
  memory: mebibytes,
  disk: mebibytes,
  ...Object.fromEntries(["timeout", "delay", "queue_timeout", "lifetime", "idle_timeout"].map((name) => [name, duration])),
  volumes: (all) =>
    lines(all.map(({ name, path, mode, fallback, save }) => `${name} at ${path}: ${[mode, fallback && `fallback ${fallback}`, !save && "not saved"].filter(Boolean).join(", ")}`)),
};
const TITLES = { env: "Environment", cwd: "Folder", cpus: "CPUs", pids: "Processes" };

function anyValue(value) {
  if (Array.isArray(value)) return lines(value.map(literal));
  if (typeof value === "object") return lines(pairsOf(value).map(([name, each]) => `${name}: ${JSON.stringify(each)}`));
  return plain(String(value));
}

function settings(fields) {
  const given = pairsOf(fields).filter(([name, value]) => value || !OFF_BY_DEFAULT.includes(name));
  return given.length > 0 && facts(given.map(([name, value]) => [TITLES[name] ?? words(name), (VIEWS[name] ?? anyValue)(value)]));
}

/** The parts of a spec, each as a name, what it is, and a function that makes its content. */
function parts({ files, inputs, stdin, recipe }, uploaded) {
  const written = (name, text) => [name, lineCount(text), () => code(text)];
  const sent = (name, about, { source }, isArchive) => [name, about, () => uploaded(source, name, isArchive)];

  function input(given) {
    const { source, path, archive } = given;
    const about = [archive && "archive", ...FLAGS.filter((flag) => given[flag]).map((flag) => flag.replace("_", "-"))];
    if (source.startsWith("upload:")) return sent(path, ["upload", ...about].filter(Boolean).join(", "), given, archive);
    const job = source.match(/^job:\/\/(job_[0-9a-f]{25})/)?.[1];
    const where = job ? ["It is among the artifacts of ", idLink(job), "."] : "It is read from that bucket when the work starts, so it can change until then.";
    return [path, [plain(source), ...about].filter(Boolean).join(", "), () => h("p.note", where)];
  }

  const build = (prefix, { dockerfile, context }) => [
    written(`${prefix}Dockerfile`, dockerfile),
    context && sent(`${prefix}context`, "upload, archive", context, true),
  ];
  const { contexts = {}, images = {}, compose } = recipe ?? {};
  return [
    ...Object.entries(files ?? {}).map(([name, text]) => written(name, text)),
    ...(inputs ?? []).map(input),
    typeof stdin === "string" ? written("Standard input", stdin) : stdin && sent("Standard input", "upload", stdin, false),
    ...(recipe ? build("", recipe) : []),
    ...Object.entries(contexts).map(([name, each]) => sent(name, "further context", each, true)),
    ...Object.entries(images).map(([name, each]) => sent(name, `image ${plain(each.image ?? "")}`, each, true)),
    compose && written("Compose project", JSON.stringify(compose.project, null, 2)),
    compose?.files && sent("Compose files", "upload, archive", compose.files, true),
    ...Object.entries(compose?.builds ?? {}).flatMap(([service, each]) => build(`${service}: `, each)),
  ].filter(Boolean);
}

const without = (fields, ...names) => Object.fromEntries(Object.entries(fields ?? {}).filter(([name]) => !names.includes(name)));

function view(spec, uploaded) {
  const fields = {
    ...without(spec, "files", "inputs", "stdin", "grade", "recipe"),
    ...without(spec.recipe, "dockerfile", "context", "contexts", "images", "compose"),
  };
  const part = ([name, about, content], place) => fold([h("b.mono", plain(name)), h("span.faint", about)], content, place < OPEN_AT_FIRST);
  return [
    settings(Object.fromEntries(FIRST.map((name) => [name, fields[name]]))),
    parts(spec, uploaded).map(part),
    settings(without(fields, ...FIRST)),
    spec.grade && [h("h3.entry", "Its grader"), view(spec.grade, uploaded)],
  ];
}

/** For approvers, and open while they have a verdict to give. A spec never changes, so it is read once. */
export function submitted(path, state, pageSignal) {
  function content(signal) {
    const place = h("div.spec", h("div.loading"));
    (async () => {
      while (!signal.aborted) {
        try {
          const spec = await call(`${path}/spec`, { signal });
          return place.replaceChildren(h("div", view(spec, (...what) => upload(path, ...what, signal))));
        } catch (error) {
          place.replaceChildren(note("bad", error.message));
          await pause(error.passing ? 2000 : Infinity, signal);
        }
      }
    })();
    return place;
  }
  return session.may("approve") && foldedCard("As submitted", pageSignal, content, state === "held");
}
