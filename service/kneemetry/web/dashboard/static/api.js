// HTTP requests to the service, navigation and user notifications.

import { formatFieldErrors } from "./field-errors.js";

/** A failed request. `status` is the HTTP status, or 0 for a network error. `code` is the API's error code. */
export class ApiError extends Error {
  constructor(status, body) {
    const detail = body?.detail ?? (status ? `The service returned HTTP status ${status}.` : "The service cannot be reached.");
    super(Array.isArray(detail) ? formatFieldErrors(detail) : detail);
    this.status = status;
    this.code = body?.code;
    this.fieldErrors = Array.isArray(detail) ? detail : null;
  }
}

export function redirectToSignIn() {
  location.assign(`/sign-in?next=${encodeURIComponent(location.pathname + location.search)}`);
}

/** Fetch `url` and return the response. Throw an `ApiError` unless the status is 2xx. */
export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => Promise.reject(new ApiError(0)));
  if (response.ok) return response;
  if (response.status === 401 && !location.pathname.startsWith("/sign-in")) redirectToSignIn();
  throw new ApiError(response.status, await response.json().catch(() => null));
}

/** Send `body` as JSON, or unencoded if it is a `File`. Return the parsed response, or null for status 204. */
export async function callApi(method, url, body) {
  const isJson = body !== undefined && !(body instanceof File);
  const headers = isJson ? { "Content-Type": "application/json" } : {};
  const response = await sendRequest(url, { method, headers, body: isJson ? JSON.stringify(body) : body });
  return response.status === 204 ? null : response.json();
}

let toastTimer;

export function showToast(message, severity = "success") {
  const toast = document.getElementById("toast");
  Object.assign(toast, { textContent: message, className: severity });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), severity === "success" ? 4000 : 10000);
}

/** Show `message` and `buttons` as an error toast, which stays until the next toast replaces it. */
export function showPersistentToast(message, buttons) {
  showToast(message, "error");
  clearTimeout(toastTimer);
  document.getElementById("toast").append(buttons);
}

/** Load `url`, or reload this page if `url` is empty. The loaded page shows `message` as a toast. */
export function navigateTo(url, message) {
  if (message) sessionStorage.setItem("flash-message", message);
  if (url) location.assign(url);
  else location.reload();
}

/** Return the alert element of `form`, or null if it has none or its dialog was closed during the request. */
export function findAlert(form) {
  return form.closest("dialog:not([open])") ? null : form.querySelector("[role=alert]");
}

/** Show `error` in the alert element of `form`, or as a toast if there is none. */
export function showError(form, error) {
  const message = error.fieldErrors ? formatFieldErrors(error.fieldErrors, form) : error.message;
  const alert = findAlert(form);
  if (!alert) return showToast(message, "error");
  Object.assign(alert, { hidden: false, textContent: message });
  alert.scrollIntoView({ block: "nearest" });
}

/** Return whether a keyboard event targets a form control or dialog, where shortcuts are disabled. */
export function isInputEvent(event) {
  return Boolean(event.target.closest("input:not([type=range]), select, textarea, dialog"));
}
