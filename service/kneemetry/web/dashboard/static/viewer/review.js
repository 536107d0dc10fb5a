// The approval and rejection dialogs, and the notice of a conflict with another review.

import { callApi, navigateTo, showError, showToast } from "../api.js";
import { $, createElement } from "../dom.js";

const UNKNOWN_OUTCOME = "The review may or may not have been saved. Try again: it is saved only once.";

function isOutcomeUnknown(error) {
  return error.status === 0 || error.status >= 500;
}

function createListItems(texts) {
  return texts.map((text) => createElement("li", { textContent: text }));
}

/** Call `submit(form)` for each submission of the form in `dialog`, unless a call is in progress. */
function bindSubmission(dialog, submit) {
  dialog.addEventListener("submit", async (event) => {
    const form = event.target;
    event.preventDefault();
    if (form.hasAttribute("aria-busy")) return;
    form.setAttribute("aria-busy", "true");
    await submit(form);
    form.removeAttribute("aria-busy");
  });
}

/** Post `body` to `url`. On success or a conflict, another page loads and the promise never settles. */
async function postReview({ config, draft }, form, url, body, successMessage) {
  draft.updateContent({ submission: { url, body } });
  try {
    await callApi("POST", url, body);
  } catch (error) {
    if (isOutcomeUnknown(error)) return showError(form, new Error(`${error.message} ${UNKNOWN_OUTCOME}`));
    draft.updateContent({ submission: null });
    return error.code === "stale-revision" ? draft.reloadLatestRevision() : showError(form, error);
  }
  draft.deleteContent();
  navigateTo(config.nextUrl, successMessage);
  return new Promise(() => {});
}

/**
 * Delete `draft` if the displayed revision results from its own request, whose response was lost.
 * The request is repeated to find out. Its revision is stale, so it cannot save anything now.
 */
export async function resolveSubmission(draft) {
  const { submission } = draft.content;
  const isSaved = draft.isRebased && submission && (await callApi("POST", submission.url, submission.body).then(() => true, () => false));
  if (isSaved) {
    draft.deleteContent();
    showToast("Your review was saved.");
  } else draft.updateContent({ submission: draft.isRebased ? null : submission });
}

export function updateConflictNotice({ content: { hasConflict, state, conflicts, reason } }) {
  $("#conflict-notice").hidden = !hasConflict;
  $("#unsaved-edits").hidden = !state;
  $("#no-unsaved-work").hidden = Boolean(state || reason);
  $("#conflicts").hidden = !(state && conflicts?.length);
  $("#conflicts b").textContent = conflicts?.join(", ");
  $("#unsaved-rejection").hidden = !reason;
  $("#unsaved-rejection q").textContent = reason;
}

/** Bind the rejection dialog, which does not require the images. Return the command that opens it. */
export function bindRejection(config, draft) {
  const [dialog, reasonField] = [$("#reject"), $("#reject [name=reason]")];
  bindSubmission(dialog, (form) => {
    draft.updateContent({ reason: reasonField.value });
    return postReview({ config, draft }, form, config.rejectUrl, { reason: reasonField.value, version: config.version }, "Rejected.");
  });
  return () => {
    reasonField.defaultValue = draft.content.reason ?? "";
    dialog.showModal();
  };
}

function updateApprovalDialog({ overlay, error, isPreviewStale }) {
  const losses = isPreviewStale || error ? [] : overlay.losses;
  $("#changes").replaceChildren(...createListItems(isPreviewStale ? ["Calculating the values…"] : error ? [error] : overlay.changes));
  $("#losses ul").replaceChildren(...createListItems(losses));
  $("#losses").hidden = $("#losses").disabled = !losses.length;
}

/** Bind the approval dialog. Return the command that opens it. */
export function bindApproval(editor) {
  const { config, edits } = editor;
  const dialog = $("#approve");
  editor.addEventListener("change", () => dialog.open && updateApprovalDialog(editor));
  bindSubmission(dialog, async (form) => {
    await editor.updatePreview();
    if (editor.error || !dialog.open || !form.reportValidity()) return;
    await postReview({ config, draft: edits.draft }, form, config.approveUrl, editor.requestBody, config.start === "blank" ? "Saved." : "Approved.");
  });
  return () => {
    if ($("[data-command=approveReport]").disabled) return;
    // The dialog opens before the preview arrives, so that the next key press cannot reach the page.
    dialog.showModal();
    dialog.querySelector(".primary").focus();
    editor.updatePreview({ force: true });
  };
}
