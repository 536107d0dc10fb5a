// Warns that the saved reports of a job, and the text that is copied from them, omit the user's unsaved edits.

import { showToast } from "../api.js";
import { $, createElement } from "../dom.js";
import { listOtherTabSummaries, listOwnSummaries } from "../draft-storage.js";

const notice = $("#draft-notice");
const { userName, jobId, openReportId } = JSON.parse(notice.dataset.config);

function updateNotice() {
  const isOfThisJob = (draft) => draft.userName === userName && draft.jobId === jobId;
  const links = listOwnSummaries()
    .filter((draft) => isOfThisJob(draft) && draft.reportId !== openReportId)
    .map(({ reportTitle, revisionId }) => createElement("a", { className: "button", href: `/jobs/${jobId}/viewer?revision=${revisionId}` }, reportTitle));
  // A link would open the report in this tab, without the other tab's draft.
  const otherTabTitles = new Set(listOtherTabSummaries().filter(isOfThisJob).map(({ reportTitle }) => reportTitle));
  const labels = [...otherTabTitles].map((title) => createElement("b", {}, `In another tab: ${title}.`));
  notice.querySelector(".buttons").replaceChildren(...links, ...labels);
  notice.hidden = !links.length && !labels.length;
}

updateNotice();
for (const eventType of ["pageshow", "drafts-received"]) addEventListener(eventType, updateNotice);
// The window receives the click after the document, so this toast replaces that of site.js.
addEventListener("click", ({ target }) => {
  if (target.closest("[data-copy-source=report-text]") && !notice.hidden) showToast("This is the saved text. It omits your unsaved changes.", "warning");
});
