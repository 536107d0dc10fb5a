// Event handlers and initialisation that all pages share.

import { callApi, showToast } from "./api.js";
import { $$ } from "./dom.js";
import { connectTabs } from "./draft-storage.js";
import { clearError, submitForm } from "./forms.js";
import { localiseTimes, startPolling } from "./polling.js";

/** Copy the text of `source` with `execCommand`, because the Clipboard API is unavailable without HTTPS. */
function copyText(source) {
  source.closest("details")?.setAttribute("open", "");
  getSelection().selectAllChildren(source);
  const setPlainText = (event) => {
    event.clipboardData.setData("text/plain", source.textContent);
    event.preventDefault();
  };
  document.addEventListener("copy", setPlainText, { once: true });
  if (document.execCommand("copy")) showToast("Copied.");
  else showToast("The text is selected. Copy it with your browser.", "warning");
}

// This event follows the last module of the page. site.css hides the page until then.
document.addEventListener("DOMContentLoaded", () => document.body.classList.add("scripts-ready"));

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.api) return;
  event.preventDefault();
  submitForm(event.target);
});

// A GET form omits its empty fields, and sends each item of a data-list field as a separate parameter.
document.addEventListener("formdata", ({ target: form, formData }) => {
  if (form.method !== "get") return;
  for (const [name, value] of [...formData]) {
    formData.delete(name);
    const items = "list" in form.elements[name].dataset ? value.split(/[ ,]+/) : [value];
    for (const item of items.filter(Boolean)) formData.append(name, item);
  }
  form.closest("dialog")?.close();
});

document.addEventListener("click", ({ target }) => {
  const { openDialog, closeDialog, copySource } = target.closest("button")?.dataset ?? {};
  if (openDialog) document.getElementById(openDialog).showModal();
  if (closeDialog !== undefined) target.closest("dialog").close();
  if (copySource) copyText(document.getElementById(copySource));
});

/** Show and enable a fieldset with data-show-if="NAME VALUE..." only while the control data-switch="NAME" has one of the values. */
function updateConditionalFieldsets() {
  for (const fieldset of document.querySelectorAll("[data-show-if]")) {
    const [name, ...values] = fieldset.dataset.showIf.split(" ");
    fieldset.hidden = fieldset.disabled = !values.includes(fieldset.form.querySelector(`[data-switch=${name}]`).value);
  }
}

/** Discard the edits and the error in `dialog`, so that it next opens with the values that the server rendered. */
function resetDialog(dialog) {
  for (const form of dialog.querySelectorAll("form")) {
    form.reset();
    clearError(form);
  }
  updateConditionalFieldsets();
}

// "close" does not bubble. A browser can also restore edited values after a reload or a history navigation.
document.addEventListener("close", ({ target }) => resetDialog(target), { capture: true });
addEventListener("pageshow", () => $$("dialog:not([open])").forEach(resetDialog));

// The response to a download link cannot load the sign-in page, so the session is checked first.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[download]");
  if (!link) return;
  event.preventDefault();
  // The clone is not in the document, so its click does not reach this handler.
  callApi("GET", "/api/v1/session").then(() => link.cloneNode().click(), (error) => showToast(error.message, "error"));
});

document.addEventListener("change", updateConditionalFieldsets);
updateConditionalFieldsets();
connectTabs();
startPolling();
localiseTimes(document);
for (const link of document.querySelectorAll("nav [aria-current]")) link.parentElement.scrollLeft = link.offsetLeft - 120;

if (sessionStorage.getItem("flash-message")) showToast(sessionStorage.getItem("flash-message"));
sessionStorage.removeItem("flash-message");

// A cross-site navigation, such as a link in the RIS, omits the SameSite=Strict session cookie. This same-origin request includes it.
const signInForm = document.querySelector("[data-sign-in-form]");
if (signInForm && location.search) callApi("GET", "/api/v1/session").then(() => location.replace(signInForm.dataset.redirect), () => {});
