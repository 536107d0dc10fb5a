// Finds the marker under a pointer, and converts drags and taps into edits.

import { computeDistance, isOnFrame } from "./overlay.js";

const HIT_RADIUS_PX = { mouse: 12, touch: 24, touchSelected: 48 };

function findNearestMarker(editor, screenPoint, radius, requiredName) {
  const { frame, matrix } = editor.viewport;
  const candidates = editor.markers
    .filter((marker) => marker.className !== "previous" && isOnFrame(marker, frame) && (!requiredName || marker.name === requiredName))
    .map((marker) => ({ marker, distance: computeDistance(matrix.transformPoint({ x: marker.x, y: marker.y }), screenPoint) }))
    .filter(({ distance }) => distance <= radius);
  return candidates.sort((a, b) => a.distance - b.distance)[0]?.marker;
}

export function isOverLandmark(editor, screenPoint) {
  return editor.config.editable && !editor.isPlacing && Boolean(findNearestMarker(editor, screenPoint, HIT_RADIUS_PX.mouse));
}

/**
 * Return `{move, cancel}` for the landmark at `screenPoint`, or null if there is none.
 * Touch input drags only the selected landmark, so that panning cannot move others by accident.
 */
export function startDrag(editor, screenPoint, isTouch) {
  if (!editor.config.editable || editor.isPlacing || (isTouch && !editor.selectedLandmark && !editor.tool)) return null;
  const marker = isTouch
    ? findNearestMarker(editor, screenPoint, HIT_RADIUS_PX.touchSelected, editor.selectedLandmark)
    : findNearestMarker(editor, screenPoint, HIT_RADIUS_PX.mouse);
  if (!marker) return null;
  const origin = editor.viewport.toImagePoint(screenPoint);
  const { tool } = editor;
  let hasMoved = false;
  return {
    move: (point) => {
      if (!hasMoved) editor.edits.beginUndoStep();
      hasMoved = true;
      const [source, target] = [marker.source ?? marker, editor.viewport.toImagePoint(point)];
      const position = editor.toFramePosition({ x: source.x + target.x - origin.x, y: source.y + target.y - origin.y });
      if (tool) tool.moveMarker(marker, position);
      else editor.edits.setLandmark((editor.selectedLandmark = marker.name), position);
      editor.isNudging = !tool;
      editor.updatePreview();
    },
    cancel: () => hasMoved && editor.undoEdit(),
  };
}

export function handleTap(editor, screenPoint, isTouch) {
  if (!editor.areLinesVisible) return;
  if (editor.tool?.isPlacing) return editor.tool.placePoint(editor.toFramePosition(editor.viewport.toImagePoint(screenPoint)));
  if (editor.tool) return;
  if (editor.isPlacing) return editor.setSelectedPosition(editor.viewport.toImagePoint(screenPoint));
  editor.selectedLandmark = findNearestMarker(editor, screenPoint, isTouch ? HIT_RADIUS_PX.touch : HIT_RADIUS_PX.mouse)?.name ?? null;
  editor.isNudging = true;
  editor.notifyChange();
}
