// Changes the displayed slice and region: by index, or to show a landmark or a measurement.

import { clamp } from "./viewport.js";

const SCROLL_MARGIN_PX = 30;

export function showSlice(editor, index) {
  const { frames } = editor.viewport.frame.stack;
  editor.isNudging = false;
  editor.viewport.scrollTo(frames[clamp(index, 0, frames.length - 1)]);
  editor.notifyChange();
}

export function scrollSlices(editor, offset) {
  showSlice(editor, editor.viewport.frame.index + offset);
}

export function showFrame(editor, frame, region) {
  editor.isNudging = false;
  editor.viewport.showFrame(frame, region);
  editor.notifyChange();
}

function scrollIntoView(editor, position) {
  const { viewport } = editor;
  const frame = editor.scene.findFrame(position);
  if (!frame) return;
  if (frame.stack === viewport.frame.stack) viewport.scrollTo(frame);
  else viewport.showFrame(frame);
  if (!viewport.containsPoint(position, SCROLL_MARGIN_PX)) {
    viewport.centreOn(position);
    viewport.refreshWindow();
  }
}

export function selectLandmark(editor, name) {
  Object.assign(editor, { selectedLandmark: name, tool: null, isNudging: true, areLinesVisible: true });
  if (editor.selectedPosition) scrollIntoView(editor, editor.selectedPosition);
  editor.notifyChange();
}

/** Highlight the lines of the measurement `key`, and show the slice that has its label. */
export function highlightMeasurement(editor, key) {
  Object.assign(editor, { highlightedKey: key, tool: null, isNudging: false, areLinesVisible: true });
  const { annotations } = editor.overlay;
  const annotation =
    annotations.find(({ labels }) => labels.some((label) => label.key === key)) ??
    annotations.find(({ strokes }) => strokes.some((stroke) => stroke.keys.includes(key)));
  if (annotation) {
    const point = annotation.labels.find((label) => label.key === key)?.anchor ?? annotation.strokes.find((stroke) => stroke.keys.includes(key)).points[0];
    scrollIntoView(editor, { image: annotation.image, frame: annotation.frame, ...point });
  }
  editor.notifyChange();
}
