// Refreshes each element that has an id and data-refresh with the server's current HTML.
// The poll interval is the smallest data-refresh value, in seconds. Polling stops when no element has a value.

import { redirectToSignIn } from "./api.js";

const IDENTIFYING_ATTRIBUTES = ["id", "href", "aria-label", "data-title"];
const lastHtmlById = new Map();

export function localiseTimes(root) {
  for (const element of root.querySelectorAll("time[datetime]")) {
    const date = new Date(element.dateTime);
    const text = new Date(date - date.getTimezoneOffset() * 60000).toISOString();
    const isToday = date.toDateString() === new Date().toDateString();
    element.textContent = `${isToday ? "Today" : text.slice(0, 10)} ${text.slice(11, element.dataset.precision === "seconds" ? 19 : 16)}`;
  }
}

/** Replace `region` with `replacement`, preserving open <details> elements and the focus. */
function replaceRegion(region, replacement) {
  const focused = document.activeElement;
  const attribute = region.contains(focused) && IDENTIFYING_ATTRIBUTES.find((name) => focused.hasAttribute(name));
  for (const details of region.querySelectorAll("details[id][open]")) replacement.querySelector(`#${details.id}`)?.setAttribute("open", "");
  localiseTimes(replacement);
  region.replaceWith(replacement);
  replacement.dispatchEvent(new Event("refreshed", { bubbles: true }));
  if (attribute) replacement.querySelector(`[${attribute}="${CSS.escape(focused.getAttribute(attribute))}"]`)?.focus({ preventScroll: true });
}

async function refreshRegions() {
  // The header tells the server not to reset the session's idle timeout.
  const response = await fetch(location.href, { headers: { "X-Kneemetry-Poll": "1" } });
  if (response.status === 401) return redirectToSignIn();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const region of document.querySelectorAll("[data-refresh]")) {
    const replacement = page.getElementById(region.id);
    if (replacement && replacement.outerHTML !== lastHtmlById.get(region.id) && !region.querySelector("form[aria-busy], dialog[open]")) {
      lastHtmlById.set(region.id, replacement.outerHTML);
      replaceRegion(region, replacement);
    }
  }
}

function scheduleRefresh() {
  const intervals = [...document.querySelectorAll("[data-refresh]")].map((region) => Number(region.dataset.refresh)).filter(Boolean);
  if (!intervals.length) return;
  setTimeout(async () => {
    if (!document.hidden) {
      document.getElementById("offline").hidden = await refreshRegions().then(() => true, () => false);
    }
    scheduleRefresh();
  }, 1000 * Math.min(...intervals));
}

export function startPolling() {
  for (const region of document.querySelectorAll("[data-refresh]")) lastHtmlById.set(region.id, region.outerHTML);
  scheduleRefresh();
}
