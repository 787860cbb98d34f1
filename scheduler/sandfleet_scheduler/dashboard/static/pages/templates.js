// The list of templates and image aliases, and one version of a template.

import { call } from "../api.js";
import { h } from "../dom.js";
import { bytes, command, count, moment, plain } from "../format.js";
import { live } from "../live.js";
import { badge, capped, card, code, facts, heading, headingOf, idLink, nameLink, note, table, templateLink, when } from "../parts/basics.js";
import { action } from "../parts/dialog.js";
import { filters, gather, listing } from "../parts/listing.js";
import { link } from "../router.js";

const MOST_ROWS = 500;
const size = (field) => (version) => version[field] !== null && bytes(version[field]);
const SIZES = [
  ["Size", size("size"), "number"],
  ["Stored for it alone", size("exclusive_bytes"), "number"],
  ["Built", (version) => when(version.created_at), "number"],
];

export const TEMPLATE_COLUMNS = [
  ["Name", (template) => nameLink("templates", template.name), "fill"],
  ["Kind", (template) => badge(template.stock ? "stock" : "built")],
  ["Version", (template) => template.version, "number"],
  ["Kept warm", (template) => template.warm > 0 && count(template.warm), "number"],
  ...SIZES,
];
const ALIASES = [
  ["Image", (alias) => plain(alias.image), "mono fill"],
  ["Template", (alias) => alias.template],
  ["Gives now", (alias) => (alias.resolved ? templateLink(alias.resolved) : "nothing, as that was removed")],
];
const PACKAGES = [
  ["Kind", (each) => plain(each.kind)],
  ["Name", (each) => plain(each.name), "mono wrap"],
  ["Version", (each) => plain(each.version), "mono wrap"],
];

const notAll = ({ next }, advice) => next && h("p.note", "These are not all. ", h("code", advice), " lists the rest.");

export function templates(page) {
  const { signal } = page;
  const draw = (found) =>
    found.rows.length > 0 && card("Image aliases", table(ALIASES, found.rows, ({ image }) => image), notAll(found, "sandfleet template aliases"));
  const aliases = live(signal, () => gather("aliases", {}, MOST_ROWS, signal), draw);
  aliases.classList.add("optional");
  return [heading("Templates", h("div.actions", filters(page.parameters))), listing("templates", TEMPLATE_COLUMNS, page, () => null), aliases];
}

function settings(title, all) {
  const text = (value) => (typeof value === "object" ? plain(JSON.stringify(value)) : command(String(value)));
  const given = Object.entries(all).filter(([, value]) => value && (typeof value !== "object" || Object.keys(value).length));
  return given.length > 0 && card(title, facts(given.map(([name, value]) => [plain(name), h("span.mono", text(value))])));
}

function versions(shown, all, tags) {
  const tagsOf = Map.groupBy(tags.rows, (each) => each.version);
  const open = ({ name, version }) =>
    h("a.row-link", { href: link(`templates/${name}`, { version }), "aria-current": version === shown.version && "true" }, `${name}@${version}`);
  const marks = ({ current, version }) =>
    h("span.chips", current && badge("current"), (tagsOf.get(version) ?? []).map(({ tag }) => h("span.chip", tag)));
  const columns = [["Version", open], ["Tags", marks, "fill"], ...(shown.stock ? [] : SIZES)];
  return card("Versions", table(columns, all.rows, (each) => each.version), notAll(all, `sandfleet template history ${shown.name}`));
}

export function template({ id: name, parameters, signal }) {
  const path = `templates/${name}`;
  const load = () =>
    Promise.all([
      call(path, { version: parameters.get("version"), signal }),
      gather(`${path}/versions`, {}, MOST_ROWS, signal, "templates"),
      gather(`${path}/tags`, {}, MOST_ROWS, signal, "tags"),
    ]);

  function draw([shown, all, tags]) {
    const { version, stock, current, recipe, packages } = shown;
    const effect = `New work that names ${name} will get version ${version}.`;
    const choose = { title: "Make current", effect, path: `${path}/rollback`, body: { version }, tone: "plain" };
    const details = facts([
      ["Size", size("size")(shown)],
      ["Stored", shown.exclusive_bytes !== null && `${bytes(shown.exclusive_bytes)} for it alone, ${bytes(shown.shared_bytes ?? 0)} shared`],
      ["Kept warm", shown.warm ? `${count(shown.warm)} on each worker` : "only on demand"],
      ["Built", shown.created_at && moment(shown.created_at)],
      ["Build", idLink(shown.build)],
      ["Digest", shown.digest && h("span.mono", shown.digest)],
    ]);
    return [
      headingOf("templates", `${name}@${version}`, current ? "current" : "not_current", !current && !stock && action("templates", choose)),
      stock && note("neutral", "this is a stock template, which all tenants share"),
      h(
        "div.columns",
        h(
          "div.stack",
          versions(shown, all, tags),
          recipe.dockerfile && card("Dockerfile", code(recipe.dockerfile)),
          packages.length > 0 &&
            card(["Packages", h("span.faint", count(packages.length))], h("div.tall", { tabindex: 0 }, capped(PACKAGES, packages, `sandfleet template show ${name}@${version} --json`))),
        ),
        h("div.stack", card("Details", details), settings("Sources", shown.sources), settings("Image", shown.config), settings("Start", shown.startup)),
      ),
    ];
  }

  return [live(signal, load, draw)];
}
