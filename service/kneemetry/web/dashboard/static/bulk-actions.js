// The job selection and the dialog of bulk_macros.html. The API handles one batch per request, so the dialog repeats it.

import { callApi, navigateTo, showError } from "./api.js";
import { $, $$, createElement } from "./dom.js";

const MAX_LINKS_PER_REASON = 20;
const dialog = $("#bulk-action");
const form = dialog.querySelector("form");
const [status, skippedList, cancelButton, submitButton] = ["[role=status]", "ul", "[data-close-dialog]", ".primary"].map((selector) => form.querySelector(selector));
const selectedIds = new Set();
/** The action that the dialog shows, with its progress. */
let operation;

const getJobId = (checkbox) => Number(checkbox.dataset.jobId);
const formatJobCount = (count) => `${count.toLocaleString("en")} ${count === 1 ? "job" : "jobs"}`;

/** Apply `selectedIds` to the checkboxes, which polling replaces. A job that is no longer listed is deselected. */
function renderSelection() {
  if (!$("#select-all-jobs")) return;
  const checkboxes = $$("[data-job-id]");
  for (const id of selectedIds.difference(new Set(checkboxes.map(getJobId)))) selectedIds.delete(id);
  for (const checkbox of checkboxes) checkbox.checked = selectedIds.has(getJobId(checkbox));
  for (const button of $$("[data-needs-selection]")) button.disabled = !selectedIds.size;
  $("#select-all-jobs").checked = selectedIds.size > 0 && selectedIds.size === checkboxes.length;
  $("#selection-count").textContent = selectedIds.size ? `${formatJobCount(selectedIds.size)} selected` : "";
}

async function openDialog({ bulkAction: action, title, selection }) {
  const isResend = action === "resend";
  // `crypto.randomUUID` is unavailable without HTTPS.
  const requestId = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const body = { ...(selection ? JSON.parse(selection) : { job_ids: [...selectedIds] }), ...(isResend && { request_id: requestId }) };
  operation = { action, body, acceptedCount: 0, skipped: [] };
  form.querySelector("h2").textContent = title;
  for (const element of form.querySelectorAll("[data-action]")) element.hidden = element.dataset.action !== action;
  for (const element of [status, skippedList, form.querySelector("[role=alert]")]) element.hidden = true;
  Object.assign(submitButton, { textContent: isResend ? "Resend" : "Retry", hidden: false, disabled: false });
  cancelButton.textContent = "Cancel";
  form.destination.replaceChildren(form.destination.options[0]);
  form.destination.disabled = false;
  dialog.showModal();
  if (!isResend) return;
  const { destinations } = await callApi("GET", "/api/v1/overview");
  const options = destinations.filter(({ health }) => health !== "removed").map(({ name }) => new Option(name, name));
  form.destination.replaceChildren(form.destination.options[0], ...options);
}

function describeProgress({ action, acceptedCount, skipped }) {
  const accepted = `${action === "retry" ? "Retrying" : "Resending"} ${formatJobCount(acceptedCount)}.`;
  return [acceptedCount && accepted, skipped.length && `Skipped ${formatJobCount(skipped.length)}.`].filter(Boolean).join(" ") || "No job matches.";
}

function renderProgress() {
  Object.assign(status, { hidden: false, textContent: describeProgress(operation) });
  const items = [...Map.groupBy(operation.skipped, ({ reason }) => reason)].map(([reason, jobs]) => {
    const links = jobs.slice(0, MAX_LINKS_PER_REASON).flatMap(({ id }) => [" ", createElement("a", { href: `/jobs/${id}` }, `#${id}`)]);
    return createElement("li", {}, reason, ...links, jobs.length > MAX_LINKS_PER_REASON ? ` and ${jobs.length - MAX_LINKS_PER_REASON} more` : "");
  });
  skippedList.replaceChildren(...items);
  skippedList.hidden = !items.length;
}

/** Request the remaining batches of `current`, until the dialog is closed. After an error, the next call resumes. */
async function requestBatches(current) {
  current.body.destination = form.destination.value || undefined;
  do {
    const result = await callApi("POST", `/api/v1/jobs/${current.action}`, current.body);
    current.acceptedCount += result.accepted.length;
    current.skipped.push(...result.skipped);
    current.body.after = result.next_after;
    if (current !== operation || !dialog.open) return navigateTo(null, describeProgress(current));
    form.destination.disabled = true;
    renderProgress();
  } while (current.body.after);
  if (current.acceptedCount && !current.skipped.length) return navigateTo(null, describeProgress(current));
  submitButton.hidden = true;
  cancelButton.textContent = "Close";
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  submitButton.disabled = form.querySelector("[role=alert]").hidden = true;
  requestBatches(operation).catch((error) => {
    showError(form, error);
    submitButton.disabled = false;
  });
});

dialog.addEventListener("close", () => operation?.acceptedCount && navigateTo(null, describeProgress(operation)));

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-bulk-action]");
  if (button) openDialog(button.dataset).catch((error) => showError(form, error));
});

document.addEventListener("change", ({ target }) => {
  const checkboxes = target.id === "select-all-jobs" ? $$("[data-job-id]") : target.dataset.jobId ? [target] : [];
  for (const checkbox of checkboxes) selectedIds[target.checked ? "add" : "delete"](getJobId(checkbox));
  renderSelection();
});

document.addEventListener("refreshed", renderSelection);
