// Keeps the controls, thumbnails and measurement table in sync with the editor's state.

import { $, $$, createElement } from "../dom.js";
import { showFrame } from "./navigation.js";
import { drawOverlay, isOnFrame } from "./overlay.js";

const DEFAULT_HINT = matchMedia("(pointer: coarse)").matches ? "Tap a landmark, then drag to correct it." : "Drag a landmark to correct it.";
const PREFETCH_SLICE_OFFSETS = [1, -1, 2, -2, 3, -3];

export class Panels {
  #thumbnails = [];
  #regionsKey = "";
  #tableHtml = null;
  #htmlBySelector = new Map();

  constructor(editor) {
    this.editor = editor;
    editor.addEventListener("change", () => this.updateAll());
    editor.viewport.onDraw = (viewport) => {
      const { overlay, markers, highlightedKey, tool, areLinesVisible } = editor;
      drawOverlay(viewport, { annotations: (areLinesVisible && (tool ?? overlay)?.annotations) || [], markers, highlightedKey });
    };
    $("#stack").append(...editor.scene.stacks.map((stack, index) => new Option(stack.label, index)));
    $("#stack").hidden = editor.scene.stacks.length < 2;
  }

  updateAll() {
    this.editor.viewport.simulation = this.editor.tool?.simulation ?? null;
    this.editor.viewport.requestRedraw();
    this.#updateViewControls();
    if (!this.editor.overlay) return;
    this.#updateThumbnails();
    this.#updateMeasurementTable();
    this.#updateFragment("#report-summary", this.editor.overlay.summary);
    this.#updateFragment("#follow-up", this.editor.overlay.follow_up);
    this.#updateFragment("#plan", this.editor.overlay.plan);
    this.#updateLandmarkControls();
    this.#updateReviewControls();
  }

  #updateViewControls() {
    const { viewport: { frame }, scene, isWindowingMode, areLinesVisible } = this.editor;
    const { frames } = frame.stack;
    $("#stack").value = scene.stacks.indexOf(frame.stack);
    $("#slices").hidden = frames.length < 2;
    Object.assign($("#slice"), { max: frames.length, value: frame.index + 1 });
    $("#slices output").value = `${frame.index + 1} / ${frames.length}`;
    $("#caption").textContent = this.editor.viewport.fragments.length ? `Simulation · ${frame.caption}` : frame.caption;
    $("#viewer").classList.toggle("has-tool", Boolean(this.editor.tool));
    $("[data-command=toggleWindowing]").setAttribute("aria-pressed", isWindowingMode);
    $("[data-command=toggleLines]").setAttribute("aria-pressed", areLinesVisible);
    for (const neighbour of PREFETCH_SLICE_OFFSETS.map((offset) => frames[frame.index + offset]).filter(Boolean)) {
      scene.tileCache.getTile(neighbour, scene.tileCache.getCoarsestLevel(neighbour), 0, 0);
    }
  }

  /** Redraw the thumbnails. They are recreated only when the list of regions changes, so they do not move during a drag. */
  #updateThumbnails() {
    const { editor } = this;
    const { regions } = editor.overlay;
    const regionsKey = JSON.stringify(regions.map(({ caption, image, frame }) => [caption, image, frame]));
    if (regionsKey !== this.#regionsKey) {
      this.#regionsKey = regionsKey;
      const buttons = regions.map((_, index) => createElement("button", { type: "button", className: "viewport", onclick: () => this.showRegion(index) }));
      $("#thumbnail-list").replaceChildren(...buttons);
      this.#thumbnails = regions.map((region, index) => editor.scene.createThumbnail(buttons[index], region, () => editor.overlay));
    }
    for (const thumbnail of this.#thumbnails) {
      thumbnail.element.classList.toggle("active", thumbnail.frame.stack.frames.length > 1 && thumbnail.frame === editor.viewport.frame);
      thumbnail.requestRedraw();
    }
  }

  showRegion(index) {
    const region = this.editor.overlay?.regions[index];
    if (region) showFrame(this.editor, this.editor.scene.findFrame(region), region);
  }

  #updateMeasurementTable() {
    const { overlay, error, isPreviewStale, highlightedKey } = this.editor;
    const container = $("#values");
    if (overlay.table !== this.#tableHtml) {
      const focusedKey = container.contains(document.activeElement) && document.activeElement.closest("tr")?.dataset.key;
      container.innerHTML = this.#tableHtml = overlay.table; // The server escapes this HTML.
      if (focusedKey) container.querySelector(`[data-key="${focusedKey}"] button`)?.focus();
      $("#announcements").textContent = overlay.changes.join(". ");
    }
    container.hidden = Boolean(error);
    container.setAttribute("aria-busy", isPreviewStale);
    for (const title of $$("[data-title]")) title.textContent = overlay.title;
    for (const row of $$("#values [data-key]")) row.querySelector("button").setAttribute("aria-pressed", row.dataset.key === highlightedKey);
  }

  /** Show `html`, which the server escapes, in the element `selector` if the page has it. */
  #updateFragment(selector, html) {
    const container = $(selector);
    if (!container) return;
    if (html !== this.#htmlBySelector.get(selector)) container.innerHTML = html;
    this.#htmlBySelector.set(selector, html);
    container.hidden = Boolean(this.editor.error);
    container.setAttribute("aria-busy", this.editor.isPreviewStale);
  }

  #updateLandmarkControls() {
    const { edits, selectedLandmark, isSelectionVisible, projectedPosition, isPlacing, config, viewport } = this.editor;
    for (const button of $$("[data-landmark]")) {
      const name = button.dataset.landmark;
      const position = edits.landmarks[name];
      button.setAttribute("aria-pressed", name === selectedLandmark);
      button.setAttribute("aria-label", `${name}, ${config.landmarkDescriptions[name]}${position ? "" : ", missing"}`);
      button.className = !position ? "missing" : name in edits.state.landmarks ? "moved" : "";
      button.classList.toggle("other-frame", Boolean(position) && !isOnFrame(position, viewport.frame));
    }
    viewport.element.classList.toggle("placing", isPlacing);
    const hint = this.#getHint();
    if ($("#hint").textContent !== hint) $("#hint").textContent = hint;
    if (!config.editable) return;
    $("[data-command=moveToSlice]").hidden = !projectedPosition;
    $("[data-command=restoreLandmark]").hidden = !(selectedLandmark in edits.state.landmarks && edits.baseLandmarks[selectedLandmark]);
    $("[data-command=removeLandmark]").hidden = !isSelectionVisible;
  }

  #getHint() {
    const { tool, error, selectedLandmark, isPlacing, areLinesVisible, config } = this.editor;
    if (config.editable && !areLinesVisible) return "Show the lines to edit the landmarks.";
    if (tool) return error ?? tool.hint;
    if (!selectedLandmark) return config.editable ? DEFAULT_HINT : "";
    return `${selectedLandmark}: ${isPlacing ? "click or tap the " : ""}${config.landmarkDescriptions[selectedLandmark]}`;
  }

  #updateReviewControls() {
    const { edits, config, error } = this.editor;
    if (!config.editable) return;
    $("[data-command=undoEdit]").disabled = !edits.canUndo;
    $("[data-command=redoEdit]").disabled = !edits.canRedo;
    $("[data-command=discardEdits]").disabled = !(edits.isDirty || edits.draft.content.reason);
    $("[data-command=approveReport]").disabled = Boolean(error) || (!edits.isDirty && config.requiresEdit);
    $("#results").classList.toggle("dirty", edits.isDirty);
    $("#side").value = edits.state.side ?? "";
    $("#preview-error").hidden = !error;
    $("#preview-error span").textContent = error;
    for (const button of $$("[data-copy-source]")) button.disabled = edits.isDirty;
  }
}
