// The upload page: file selection, upload progress and the upload result.

import { ApiError, navigateTo, redirectToSignIn, showError } from "./api.js";
import { $, $$, createElement } from "./dom.js";

const form = $("#upload");
const progress = $("#upload progress");
let selectedFiles = [];

function selectFiles(files) {
  selectedFiles = files;
  const megabytes = files.reduce((sum, file) => sum + file.size, 0) / 1e6;
  const isWithinLimit = megabytes < form.dataset.limitMb;
  $("#upload-summary p").textContent = `${files.length === 1 ? files[0].name : `${files.length} files`}, ${megabytes.toFixed(1)} MB`;
  $("#upload-summary").hidden = !files.length || !isWithinLimit;
  $("#photo").hidden = !files.some((file) => /^image\/(jpeg|png)$/.test(file.type));
  $("#upload [role=alert]").hidden = true;
  if (!isWithinLimit) showError(form, new Error(`The selected files exceed the upload limit of ${form.dataset.limitMb} MB.`));
  $("#upload-summary button").focus();
}

/** Return the files of a `FileSystemEntry`, recursively if it is a directory. */
async function listFiles(entry) {
  if (entry.isFile) return [await new Promise((resolve, reject) => entry.file(resolve, reject))];
  const [reader, files] = [entry.createReader(), []];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return files;
    files.push(...(await Promise.all(batch.map(listFiles))).flat());
  }
}

/** Post `body` with XMLHttpRequest, because `fetch` does not report upload progress. */
function sendUpload(body) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.upload.onprogress = ({ loaded, total }) => (progress.value = loaded / total);
    request.upload.onload = () => progress.removeAttribute("value");
    request.onloadend = () => (request.status === 200 ? resolve(request.response) : reject(new ApiError(request.status, request.response)));
    request.open("POST", "/api/v1/uploads");
    request.send(body);
  });
}

function showUploadResult({ jobs, stored, skipped }) {
  if (new Set(jobs.map((job) => job.study_uid)).size === 1 && !skipped.length) return navigateTo(`/jobs/${jobs[0].id}`);
  const createRow = (title, detail) => createElement("tr", {}, createElement("td", { className: "wrap" }, title, createElement("small", {}, detail)));
  $("#upload-result h2").textContent = `Files stored: ${stored}. Skipped: ${skipped.length}.`;
  $("#upload-result tbody").replaceChildren(
    ...jobs.map((job) => createRow(createElement("a", { href: `/jobs/${job.id}` }, `Job ${job.id}: ${job.analysis}`), `Patient ID ${job.patient_id}`)),
    ...skipped.map(({ source, reason }) => createRow(source, reason)),
  );
  $("#upload-result").hidden = false;
}

for (const input of $$("#upload [type=file]")) {
  input.onchange = () => {
    selectFiles([...input.files]);
    input.value = "";
  };
}

document.addEventListener("dragover", (event) => {
  event.preventDefault();
  $(".drop-zone").classList.add("drag-over");
});
document.addEventListener("dragleave", () => $(".drop-zone").classList.remove("drag-over"));
document.addEventListener("drop", async (event) => {
  event.preventDefault();
  $(".drop-zone").classList.remove("drag-over");
  const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  selectFiles((await Promise.all(entries.map(listFiles))).flat());
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const body = $("#photo").hidden ? new FormData() : new FormData(form);
  for (const file of selectedFiles) body.append("file", file);
  [progress.hidden, $("#upload-summary button").disabled, $("#upload-result").hidden] = [false, true, true];
  try {
    const result = await sendUpload(body);
    form.reset(); // Otherwise the next photo would be assigned to the same patient.
    selectFiles([]);
    showUploadResult(result);
  } catch (error) {
    if (error.status === 401) redirectToSignIn();
    showError(form, error);
  } finally {
    [progress.hidden, $("#upload-summary button").disabled] = [true, false];
  }
});

$("#fetch")?.addEventListener("api-success", (event) => {
  event.preventDefault();
  navigateTo(`/jobs?${new URLSearchParams({ q: event.target.accession.value.trim() })}`, "Fetched.");
});
