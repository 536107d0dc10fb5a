// Keyboard navigation in a job list.

import { isInputEvent } from "./api.js";

const ROW_OFFSET_BY_KEY = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 };
const getRowLinks = () => [...document.querySelectorAll("#job-list .row-link")];

document.addEventListener("keydown", (event) => {
  if (!(event.key in ROW_OFFSET_BY_KEY) || isInputEvent(event) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  getRowLinks()[Math.max(getRowLinks().indexOf(document.activeElement) + ROW_OFFSET_BY_KEY[event.key], 0)]?.focus();
});

if (matchMedia("(pointer: fine)").matches) getRowLinks()[0]?.focus();
