// Modal dialogs, and the buttons that ask before they act.

import { call } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { refresh } from "../live.js";
import { session } from "../session.js";

export function openDialog(title, content, { button, onsubmit } = {}) {
  const close = h("button", { type: "button", onclick: () => dialog.close() }, button ? "Go back" : "Close");
  const form = h("form.stack", { onsubmit }, h("h2", title), content, h("div.actions", close, button));
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

function confirm({ title, effect, tone, path, method = "POST", body, decision, next }) {
  const failure = h("p.note.bad", { role: "alert", hidden: true });
  const button = h(`button.${tone}`, title);
  const note = decision && h("input", { maxlength: 1000, autocomplete: "off" });

  async function onsubmit(event) {
    event.preventDefault();
    button.disabled = true;
    try {
      await call(path, { method, body: decision ? { ...decision, note: note.value } : body });
      dialog.close();
      if (next) return location.replace(next);
    } catch (error) {
      Object.assign(failure, { textContent: sentence(error.message), hidden: false });
      button.disabled = false;
    }
    refresh();
  }

  const content = [h("p", effect), note && h("label.field", "Note for the audit trail", note), failure];
  const dialog = openDialog(`${title}?`, content, { button, onsubmit });
}

/** A button for those who have `role`. A `decision` is sent with a note. `next` is the page to go on to. */
export function action(role, details) {
  const { title, tone = "danger" } = details;
  const onclick = () => confirm({ ...details, tone });
  return session.may(role) && h(`button.${tone}`, { "data-key": title, onclick }, title);
}
