// The list of volumes and caches, and one of them.

import { call } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, moment } from "../format.js";
import { live } from "../live.js";
import { badge, card, facts, heading, headingOf, idLink, nameLink, note, shortId, tiles, when } from "../parts/basics.js";
import { action } from "../parts/dialog.js";
import { filters, listing } from "../parts/listing.js";
import { events } from "../parts/records.js";
import { link, linkTo } from "../router.js";
import { session } from "../session.js";

const kindOf = (volume) => (volume.cache ? "cache" : "volume");
const holder = ({ holder: id, waiting }) =>
  id && [h("a.mono", { href: linkTo(id), title: id }, shortId(id)), waiting > 0 && h("span.faint", ` ${count(waiting)} waiting`)];

export const VOLUME_COLUMNS = [
  ["Name", (volume) => nameLink("volumes", volume.name), "fill"],
  ["Kind", (volume) => badge(kindOf(volume))],
  ["Held by", holder],
  ["Version", (volume) => count(volume.version), "number"],
  ["Files", (volume) => count(volume.files), "number"],
  ["Size", (volume) => bytes(volume.size), "number"],
  ["Stored", (volume) => bytes(volume.stored_bytes), "number"],
  ["Used", (volume) => when(volume.used_at), "number"],
];

export function volumes(page) {
  const hint = () => ["Make one with ", h("code", "sandfleet run --volume data:/data -- ls /data")];
  return [heading("Volumes", h("div.actions", filters(page.parameters))), listing("volumes", VOLUME_COLUMNS, page, hint)];
}

export function volume({ id: name, signal }) {
  const path = `volumes/${encodeURIComponent(name)}`;
  const remove = { title: "Remove volume", effect: `All files of ${name} will be deleted, for good.`, path, method: "DELETE", next: link("volumes") };
  const draw = (found) => [
    headingOf("volumes", name, kindOf(found), !found.holder && action("submit", remove)),
    found.holder && note("neutral", "it cannot be removed while it is held"),
    tiles(
      ["Size", bytes(found.size), "of its files"],
      ["Files", count(found.files), "with folders and links"],
      ["Stored", bytes(found.stored_bytes), "some perhaps shared"],
      ["Version", count(found.version), found.saved_at ? ["saved ", when(found.saved_at)] : "never saved"],
    ),
    card(
      "Details",
      facts([
        ["Held by", idLink(found.holder)],
        ["Waiting", found.waiting || null],
        ["Saved by", idLink(found.saved_by)],
        ["Created", moment(found.created_at)],
        ["Last used", moment(found.used_at)],
        ["Evicted", found.expires_at && `${moment(found.expires_at)}, unless it is used again`],
      ]),
    ),
  ];
  // Other roles may read only the events of jobs and sandboxes.
  const history = h("div.stack.after-found", session.may("approve") && events(name, signal));
  return [live(signal, () => call(path, { signal }), draw), history];
}
