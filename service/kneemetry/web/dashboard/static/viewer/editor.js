// The selection and editing state of the viewer. The server computes all measurements: each edit requests a new overlay.

import { callApi } from "../api.js";
import { Edits } from "./edits.js";
import { isOnFrame } from "./overlay.js";
import { clamp } from "./viewport.js";

/** Dispatches a "change" event whenever its state changes. */
export class Editor extends EventTarget {
  selectedLandmark = null;
  /** The key of the measurement whose lines are highlighted. */
  highlightedKey = null;
  /** The error message of the last preview request, or null if it succeeded. */
  error = null;
  /** Whether dragging adjusts the window instead of panning. */
  isWindowingMode = false;
  /** Whether the arrow keys move the selected landmark. Selecting or moving it sets this, and changing the view clears it. */
  isNudging = false;
  /** Whether lines and markers are drawn. Hidden markers cannot be edited, and any other edit shows them again. */
  areLinesVisible = true;
  /** The active `Planner` or `Ruler`, whose markers and lines replace those of the report, or null. */
  tool = null;

  #pendingPreview = null;
  #previewedState;

  constructor(scene, viewport, config, draft) {
    super();
    Object.assign(this, { scene, viewport, config, overlay: scene.overlay });
    this.edits = new Edits(scene, config.start, draft);
    this.#previewedState = JSON.stringify(this.edits.initialState);
  }

  get isPreviewStale() {
    return this.#previewedState !== JSON.stringify(this.edits.state);
  }

  /** The body of a preview or an approval, which is conditional on the displayed version. */
  get requestBody() {
    return { ...this.edits.state, version: this.config.version };
  }

  notifyChange() {
    this.dispatchEvent(new Event("change"));
  }

  setTool(tool) {
    this.tool = tool;
    if (tool) [this.selectedLandmark, this.highlightedKey, this.areLinesVisible] = [null, null, true];
    this.notifyChange();
  }

  /** Request previews, one at a time, until `overlay` matches the current edits. `force` requests at least one. */
  updatePreview({ force = false } = {}) {
    if (force) this.#previewedState = null;
    this.#pendingPreview ??= this.#requestPreviews().finally(() => (this.#pendingPreview = null));
    this.notifyChange();
    return this.#pendingPreview;
  }

  async #requestPreviews() {
    while (this.isPreviewStale) {
      const { state } = this.edits;
      try {
        [this.overlay, this.error] = [await callApi("POST", this.config.previewUrl, this.requestBody), null];
      } catch (error) {
        if (error.code === "stale-revision") return this.edits.draft.reloadLatestRevision();
        [this.overlay, this.error] = [{ ...this.overlay, annotations: [] }, error.message];
      }
      this.#previewedState = JSON.stringify(state);
      this.notifyChange();
    }
  }

  /** Call `mutate(edits)` as one undo step, then update the preview. */
  applyEdit(mutate) {
    if (!this.config.editable) return;
    this.edits.beginUndoStep();
    mutate(this.edits);
    this.areLinesVisible = true;
    this.updatePreview();
  }

  /** Return a landmark position on the current frame, clamped to the image and rounded to 0.01 pixels. */
  toFramePosition({ x, y }) {
    const { image, frame, columns, rows } = this.viewport.frame;
    const clampAndRound = (value, max) => Math.round(clamp(value, 0, max) * 100) / 100;
    return { image, frame, x: clampAndRound(x, columns), y: clampAndRound(y, rows) };
  }

  get selectedPosition() {
    return this.edits.landmarks[this.selectedLandmark];
  }

  /** The selected landmark projected onto the current slice if it is on another slice of this stack, otherwise null. */
  get projectedPosition() {
    const { selectedPosition: position, viewport: { frame } } = this;
    if (!position || !this.areLinesVisible || isOnFrame(position, frame)) return null;
    return this.scene.findFrame(position)?.stack === frame.stack ? this.toFramePosition(position) : null;
  }

  get isSelectionVisible() {
    const { selectedPosition: position, viewport } = this;
    return Boolean(position) && this.areLinesVisible && isOnFrame(position, viewport.frame) && viewport.containsPoint(position);
  }

  get markers() {
    if (!this.areLinesVisible) return [];
    if (this.tool) return this.tool.markers;
    const { edits, selectedLandmark, projectedPosition } = this;
    const getClassName = (name) => `${name in edits.state.landmarks ? "moved" : ""} ${name === selectedLandmark ? "selected" : ""}`;
    return [
      ...Object.keys(edits.state.landmarks)
        .filter((name) => edits.baseLandmarks[name])
        .map((name) => ({ ...edits.baseLandmarks[name], name: `${name} previous`, className: "previous" })),
      ...Object.entries(edits.landmarks).map(([name, position]) => ({ ...position, name, className: getClassName(name) })),
      ...(projectedPosition ? [{ ...projectedPosition, name: selectedLandmark, className: "projected selected" }] : []),
    ];
  }

  /** Whether the selected landmark or a point of the tool is missing, so that the next click sets its position. */
  get isPlacing() {
    if (!this.areLinesVisible) return false;
    if (this.tool) return Boolean(this.tool.isPlacing);
    return Boolean(this.config.editable && this.selectedLandmark && !this.selectedPosition);
  }

  /** Move the selected landmark to `imagePoint` on the current slice. In blind labelling, then select the next missing one. */
  setSelectedPosition(imagePoint) {
    const wasMissing = this.isPlacing;
    this.applyEdit((edits) => edits.setLandmark(this.selectedLandmark, this.toFramePosition(imagePoint)));
    this.isNudging = true;
    if (wasMissing) this.promptNextLandmark(this.selectedLandmark);
    this.notifyChange();
  }

  /** In blind labelling, select the first missing landmark from `startName` on, or from the start. */
  promptNextLandmark(startName) {
    if (this.config.start !== "blank") return;
    const names = Object.keys(this.config.landmarkDescriptions);
    const candidates = names.slice(Math.max(names.indexOf(startName), 0));
    this.selectedLandmark = candidates.find((name) => !this.edits.landmarks[name]) ?? this.selectedLandmark;
  }

  /** Move the selected landmark by (`dx`, `dy`) screen pixels. */
  moveSelectedBy(dx, dy) {
    const screenPoint = this.viewport.matrix.transformPoint({ x: this.selectedPosition.x, y: this.selectedPosition.y });
    this.setSelectedPosition(this.viewport.toImagePoint({ x: screenPoint.x + dx, y: screenPoint.y + dy }));
  }

  undoEdit() {
    this.#restoreEdits(() => this.edits.undoStep());
  }

  redoEdit() {
    this.#restoreEdits(() => this.edits.redoStep());
  }

  /** Call `restore`, and continue the labelling prompt at the first landmark that it adds or removes. */
  #restoreEdits(restore) {
    const previous = this.edits.landmarks;
    restore();
    const changedName = Object.keys(this.config.landmarkDescriptions).find((name) => name in previous !== name in this.edits.landmarks);
    if (changedName) this.promptNextLandmark(changedName);
    this.areLinesVisible = true;
    this.updatePreview();
  }

  discardEdits() {
    this.applyEdit((edits) => edits.updateState(edits.initialState));
    this.edits.draft.deleteContent();
    this.promptNextLandmark();
  }
}
