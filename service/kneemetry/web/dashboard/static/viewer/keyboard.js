// The keyboard shortcuts of the viewer.

import { isInputEvent } from "../api.js";
import { $ } from "../dom.js";

const DIRECTION_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const COMMAND_BY_KEY = {
  "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "fitImage", w: "toggleWindowing", o: "resetWindow", h: "toggleLines", t: "rotateImage",
  pageup: "showPreviousSlice", pagedown: "showNextSlice",
  "]": "selectNextLandmark", ".": "selectNextLandmark", "[": "selectPreviousLandmark", ",": "selectPreviousLandmark",
  m: "moveToSlice", p: "placeAtCentre", delete: "removeLandmark", backspace: "removeLandmark", escape: "clearSelection", z: "undoEdit", y: "redoEdit",
  a: "approveReport", r: "rejectReport", n: "skipJob", s: "toggleSimulation", "?": "showShortcuts",
};

/** Return the command name and arguments for `event`, or null if it is not a shortcut. */
function findCommand(event) {
  const key = event.key.toLowerCase();
  const hasModifier = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
  if (hasModifier && key !== "z" && key !== "y") return null;
  if (event.key in DIRECTION_BY_KEY) {
    return event.altKey || event.target.type === "range" ? null : ["handleArrowKey", DIRECTION_BY_KEY[event.key], event.shiftKey];
  }
  if (/^[1-9]$/.test(key)) return ["showRegion", key - 1];
  return key in COMMAND_BY_KEY ? [key === "z" && event.shiftKey ? "redoEdit" : COMMAND_BY_KEY[key]] : null;
}

/** Call `runCommand(name, ...arguments)` for each shortcut. A closed drop-down receives only the keys that open it. */
export function bindKeyboard(runCommand) {
  document.addEventListener("keydown", (event) => {
    const isOnDropDown = event.target.matches("select");
    // The focus can stay in a dialog for a moment after it has closed.
    const isTyping = isInputEvent(event) && !isOnDropDown && !event.target.closest("dialog");
    if (isTyping || $("dialog[open]")) return;
    const command = findCommand(event);
    const isTypeAhead = isOnDropDown && /^(\S|Home|End)$/.test(event.key) && !event.ctrlKey && !event.metaKey;
    if (command || isTypeAhead) event.preventDefault();
    if (command) runCommand(...command);
  });
}
