// A reviewer's unsaved work on one report. It is stored until it is saved or discarded.

import { readDraft, writeDraft } from "../draft-storage.js";

/**
 * The fields of `content`:
 * - `state`, `base`, `conflicts`: the edits, the data to which they apply, and the names of those that another user also changed.
 * - `reason`: the reason of a rejection that was not saved.
 * - `submission`: the `{url, body}` of a review request whose outcome is unknown.
 * - `hasConflict`: whether the revision changed after the work began.
 * - `isStale`: whether the server reported such a change, so that the next page shows it even if there are no edits.
 */
export class Draft {
  #key;

  /** `reportId` is the same for all revisions of a report. `revisionId` and `version` identify the displayed one. */
  constructor({ userName, start, jobId, reportId, reportTitle, revisionId, version }) {
    this.#key = `${userName}:${start}:${reportId}`;
    const stored = readDraft(this.#key);
    /** Whether the stored work began on another revision or version than the displayed one. */
    this.isRebased = Boolean(stored) && (stored.revisionId !== revisionId || stored.version !== version);
    const hasConflict = this.isRebased || Boolean(stored?.hasConflict);
    this.content = { ...stored, userName, jobId, reportId, reportTitle, revisionId, version, hasConflict, isStale: false };
  }

  updateContent(changes) {
    this.content = { ...this.content, ...changes };
    const { state, reason, submission, isStale } = this.content;
    writeDraft(this.#key, state || reason || submission || isStale ? this.content : null);
  }

  deleteContent() {
    this.updateContent({ state: null, conflicts: null, reason: null, submission: null, hasConflict: false });
  }

  /** Reload the page, which redirects to the latest revision and restores this draft. The promise never settles. */
  reloadLatestRevision() {
    this.updateContent({ isStale: true });
    history.scrollRestoration = "manual"; // The notice is at the top of the page.
    location.reload();
    return new Promise(() => {});
  }
}
