// The drafts of this tab, in sessionStorage. Other tabs receive only a summary, which they keep in memory.
// localStorage is not used, because a draft would then outlive the sign-in on a shared computer.

const KEY_PREFIX = "draft:";
const channel = new BroadcastChannel("drafts");
const pageId = Math.random();
const summariesByPageId = new Map();

export function readDraft(key) {
  return JSON.parse(sessionStorage.getItem(KEY_PREFIX + key));
}

/** Store `content` under `key`. A null `content` deletes the draft. */
export function writeDraft(key, content) {
  if (content) sessionStorage.setItem(KEY_PREFIX + key, JSON.stringify(content));
  else sessionStorage.removeItem(KEY_PREFIX + key);
  publishSummaries();
}

/** Return a summary of each draft of this tab that has edits, except blind labels. */
export function listOwnSummaries() {
  return Object.keys(sessionStorage)
    .filter((key) => key.startsWith(KEY_PREFIX))
    .map((key) => JSON.parse(sessionStorage.getItem(key)))
    .filter(({ state }) => state && state.start !== "blank")
    .map(({ userName, jobId, reportId, reportTitle, revisionId }) => ({ userName, jobId, reportId, reportTitle, revisionId }));
}

/** Return the summaries of all other tabs. The window dispatches "drafts-received" when they arrive. */
export function listOtherTabSummaries() {
  return [...summariesByPageId.values()].flat();
}

/** Delete the drafts of every tab, and load the sign-in page in the other tabs. */
export function broadcastSignOut() {
  sessionStorage.clear();
  channel.postMessage({ isSignOut: true });
}

function publishSummaries({ summaries = listOwnSummaries(), requestsReply = false } = {}) {
  channel.postMessage({ pageId, summaries, requestsReply });
}

function handleMessage({ data }) {
  if (data.isSignOut) {
    sessionStorage.clear();
    return location.replace("/sign-in");
  }
  summariesByPageId.set(data.pageId, data.summaries);
  if (data.requestsReply) publishSummaries();
  dispatchEvent(new Event("drafts-received"));
}

/** Exchange summaries with the other tabs for as long as this page is loaded. */
export function connectTabs() {
  channel.onmessage = handleMessage;
  addEventListener("pageshow", () => publishSummaries({ requestsReply: true }));
  addEventListener("pagehide", () => publishSummaries({ summaries: [] }));
}
