// Submits a form with data-api="METHOD /path/{field}" to the API. The body is JSON, or the file if the form has a file input.
//
// A dot in a field name creates a nested object. An empty field is omitted unless it has data-allow-empty. A field with
// data-list is split at commas, and checkboxes with a value are collected into an array. On success the form dispatches
// "api-success". Unless that event is cancelled, the browser loads data-redirect, or reloads the page.
// The value of a field with data-prefix is sent with that prefix, whether or not the user typed it.
// A form with data-changes-only sends only its hidden fields and the values that differ from the rendered ones.

import { callApi, findAlert, navigateTo, showError, showPersistentToast } from "./api.js";
import { createElement } from "./dom.js";
import { broadcastSignOut } from "./draft-storage.js";

const CONFLICT_STATUSES = [409, 412];

function readFieldValue(field, checkedValues = []) {
  if (field.type === "checkbox") {
    if (!field.hasAttribute("value")) return field.checked;
    return field.checked ? [...checkedValues, field.value] : checkedValues;
  }
  if (field.value === "" && !("allowEmpty" in field.dataset)) return undefined;
  if ("list" in field.dataset) return field.value.split(",").map((item) => item.trim()).filter(Boolean);
  if (field.dataset.prefix) return field.dataset.prefix + field.value.trim().replace(field.dataset.prefix, "");
  if ("json" in field.dataset) return JSON.parse(field.value);
  return field.type === "number" ? field.valueAsNumber : field.value;
}

function buildRequestBody(form) {
  if (form.querySelector("[type=file]")) return form.querySelector("[type=file]").files[0];
  const body = JSON.parse(form.dataset.body ?? "{}");
  for (const field of form.querySelectorAll("[name]:enabled:not([type=radio]:not(:checked))")) {
    const path = field.name.split(".");
    const name = path.pop();
    const value = readFieldValue(field, path.reduce((parent, key) => parent?.[key], body)?.[name]);
    if (value !== undefined) path.reduce((parent, key) => (parent[key] ??= {}), body)[name] = value;
  }
  return body;
}

/** Return `body` without the values that `form` had when it was rendered. Hidden fields are kept. */
function omitUnchangedValues(form, body) {
  const renderedForm = form.cloneNode(true);
  renderedForm.reset();
  for (const field of renderedForm.querySelectorAll("[type=hidden]")) field.remove();
  const renderedBody = buildRequestBody(renderedForm);
  return Object.fromEntries(Object.entries(body).filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(renderedBody[name])));
}

/** Show the conflict `error` until the user acts on it. The form keeps its values until the page is reloaded. */
function showConflict(form, error) {
  const createButton = (textContent, onclick) => createElement("button", { type: "button", textContent, onclick });
  const buttons = createElement("div", { className: "buttons conflict-buttons" }, createButton("Reload the page", () => navigateTo()));
  const alert = findAlert(form);
  if (alert) {
    alert.after(buttons);
    showError(form, error);
  } else {
    buttons.append(createButton("Dismiss", () => buttons.parentElement.replaceChildren()));
    showPersistentToast(error.message, buttons);
  }
}

/** Hide the error that the last submission of `form` displayed. */
export function clearError(form) {
  form.querySelector(".conflict-buttons")?.remove();
  form.querySelector("[role=alert]")?.setAttribute("hidden", "");
}

export async function submitForm(form) {
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  clearError(form);
  const body = "changesOnly" in form.dataset ? omitUnchangedValues(form, buildRequestBody(form)) : buildRequestBody(form);
  const [method, urlTemplate] = form.dataset.api.split(" ");
  const url = urlTemplate.replace(/\{(\w+)\}/g, (_, name) => {
    const value = body[name];
    delete body[name];
    return encodeURIComponent(value);
  });
  const button = form.querySelector("button:not([type=button])");
  button.disabled = true;
  form.setAttribute("aria-busy", "true");
  try {
    const detail = await callApi(method, url, body instanceof File || Object.keys(body).length ? body : undefined);
    if ("clearStorage" in form.dataset) broadcastSignOut();
    const successEvent = new CustomEvent("api-success", { detail, bubbles: true, cancelable: true });
    if (form.dispatchEvent(successEvent)) navigateTo(form.dataset.redirect, form.dataset.successMessage);
  } catch (error) {
    if (CONFLICT_STATUSES.includes(error.status)) showConflict(form, error);
    else showError(form, error);
  } finally {
    button.disabled = false;
    form.removeAttribute("aria-busy");
  }
}
