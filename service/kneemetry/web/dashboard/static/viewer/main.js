// The entry point of the viewer page. It binds buttons and keyboard shortcuts to commands.

import { $, $$, createElement } from "../dom.js";
import { Draft } from "./draft.js";
import { Editor } from "./editor.js";
import { bindGestures } from "./gestures.js";
import { handleTap } from "./hit-testing.js";
import { bindKeyboard } from "./keyboard.js";
import { highlightMeasurement, scrollSlices, selectLandmark, showFrame, showSlice } from "./navigation.js";
import { Panels } from "./panels.js";
import { Planner } from "./planner.js";
import { bindApproval, bindRejection, resolveSubmission, updateConflictNotice } from "./review.js";
import { Ruler } from "./ruler.js";
import { Scene } from "./scene.js";
import { bindTextFields } from "./texts.js";
import { Viewport } from "./viewport.js";

const PLACEHOLDER_DELAY_MS = 150;

const config = JSON.parse($("#viewer").dataset.config);
const draft = new Draft(config);
/** The commands that do not require the images. The others are added when the scene has loaded. */
const commands = {
  skipJob: () => $("#next")?.click(),
  showShortcuts: () => $("#shortcuts").showModal(),
  ...($("#reject") && { rejectReport: bindRejection(config, draft) }),
};

function createViewCommands(editor, panels) {
  const { viewport } = editor;
  const names = Object.keys(config.landmarkDescriptions);
  const cycleSelection = (step) =>
    names.length && selectLandmark(editor, names.at((Math.max(names.indexOf(editor.selectedLandmark), Math.min(-step, 0)) + step) % names.length));
  return {
    zoomIn: () => viewport.zoomBy(1.4),
    zoomOut: () => viewport.zoomBy(1 / 1.4),
    fitImage: () => viewport.showFrame(viewport.frame),
    rotateImage: () => viewport.rotateClockwise(),
    toggleWindowing: () => Object.assign(editor, { isWindowingMode: !editor.isWindowingMode, isNudging: false }),
    resetWindow: () => viewport.resetWindow(),
    toggleLines: () => (editor.areLinesVisible = !editor.areLinesVisible),
    showPreviousSlice: () => scrollSlices(editor, -1),
    showNextSlice: () => scrollSlices(editor, 1),
    selectNextLandmark: () => cycleSelection(1),
    selectPreviousLandmark: () => cycleSelection(-1),
    clearSelection: () => Object.assign(editor, { selectedLandmark: null, highlightedKey: null, tool: null }),
    toggleSimulation: () => $("#simulate:not([hidden])")?.click(),
    showRegion: (index) => panels.showRegion(index),
    handleArrowKey: (direction, isShiftPressed) => handleArrowKey(editor, direction, isShiftPressed),
  };
}

function createEditCommands(editor) {
  const { edits, viewport } = editor;
  return {
    undoEdit: () => editor.undoEdit(),
    redoEdit: () => editor.redoEdit(),
    moveToSlice: () => editor.projectedPosition && editor.setSelectedPosition(editor.projectedPosition),
    placeAtCentre: () => editor.isPlacing && handleTap(editor, { x: viewport.size.x / 2, y: viewport.size.y / 2 }),
    removeLandmark: () => editor.isSelectionVisible && editor.applyEdit(() => edits.setLandmark(editor.selectedLandmark, null)),
    restoreLandmark: () => editor.applyEdit(() => edits.setLandmark(editor.selectedLandmark, edits.baseLandmarks[editor.selectedLandmark])),
    discardEdits() {
      editor.discardEdits();
      updateConflictNotice(draft);
    },
    loadProposal: () => editor.applyEdit(() => edits.updateState({ landmarks: {}, side: null, start: "proposal" })),
    retryPreview: () => editor.updatePreview({ force: true }),
    approveReport: bindApproval(editor),
  };
}

function handleArrowKey(editor, [dx, dy], isShiftPressed) {
  const { viewport } = editor;
  const stepPx = isShiftPressed ? 10 : 1;
  editor.isNudging &&= config.editable && editor.isSelectionVisible;
  if (editor.isNudging) editor.moveSelectedBy(dx * stepPx, dy * stepPx);
  else if (editor.isWindowingMode) viewport.adjustWindow(20 * dx, 20 * dy);
  else if (dy && !isShiftPressed && viewport.frame.stack.frames.length > 1) scrollSlices(editor, dy);
  else viewport.panBy(-60 * dx, -60 * dy);
}

function bindControls(editor, panels) {
  const { scene, edits } = editor;
  for (const [name, command] of Object.entries({ ...createViewCommands(editor, panels), ...(config.editable && createEditCommands(editor)) })) {
    commands[name] = (...commandArguments) => {
      command(...commandArguments);
      editor.notifyChange();
    };
  }
  bindGestures(editor.viewport, editor);
  for (const button of $$("[data-landmark]")) {
    const name = button.dataset.landmark;
    button.onclick = () => selectLandmark(editor, name === editor.selectedLandmark && editor.isNudging && editor.isSelectionVisible ? null : name);
  }
  $("#values")?.addEventListener("click", ({ target }) => {
    const key = target.closest("[data-key]")?.dataset.key;
    if (key) highlightMeasurement(editor, key === editor.highlightedKey ? null : key);
  });
  $("#slice").oninput = ({ target }) => showSlice(editor, target.value - 1);
  $("#stack").onchange = ({ target }) => showFrame(editor, getMiddleFrame(scene.stacks[target.value]));
  $("#side")?.addEventListener("change", ({ target }) => editor.applyEdit(() => edits.updateState({ side: target.value || null })));
}

function getMiddleFrame({ frames }) {
  return frames[Math.floor(frames.length / 2)];
}

/** Show the key image if no tile has been drawn. A compressed radiograph takes seconds to decode, and retention deletes images. */
function showPlaceholder(caption) {
  if (!config.keyImageUrl || $("#image canvas.painted")) return;
  const figure = createElement("figure", { id: "placeholder", onpointerdown: (event) => event.stopPropagation() });
  const image = createElement("img", { src: config.keyImageUrl, alt: "The key image", onerror: () => figure.remove() });
  figure.append(image, createElement("figcaption", { className: "caption" }, caption));
  $("#placeholder")?.remove();
  $("#image").append(figure);
}

async function startViewer() {
  if (config.editable) {
    await resolveSubmission(draft);
    updateConflictNotice(draft);
  }
  const scene = await Scene.fromUrl(config.sceneUrl);
  const editor = new Editor(scene, new Viewport($("#image"), scene.tileCache), config, draft);
  if (config.editable) updateConflictNotice(draft); // The edits have now been rebased.
  const panels = new Panels(editor);
  bindControls(editor, panels);
  if ($("#text-editor")) bindTextFields(editor);
  if ($("#planner")) new Planner(editor);
  if ($("#ruler")) new Ruler(editor);
  setTimeout(() => showPlaceholder("The key image, while the full image loads"), PLACEHOLDER_DELAY_MS);
  editor.promptNextLandmark();
  if (scene.overlay?.regions.length) panels.showRegion(0);
  else showFrame(editor, getMiddleFrame(scene.stacks[scene.initialStackIndex]));
  if (config.editable) editor.updatePreview();
}

const runCommand = (name, ...commandArguments) => commands[name]?.(...commandArguments);
bindKeyboard(runCommand);
for (const button of $$("[data-command]")) button.onclick = () => runCommand(button.dataset.command);

startViewer().catch((error) => {
  if (error.code === "stale-revision") return draft.reloadLatestRevision();
  $("#viewer").classList.add("no-images");
  $("#image").setAttribute("aria-busy", "false");
  $("#image").dataset.error = error.message;
  showPlaceholder(`This is the key image. ${error.message}`);
});
