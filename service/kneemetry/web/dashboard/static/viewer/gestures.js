// Mouse, pen and touch input on the main viewport.

import { handleTap, isOverLandmark, startDrag } from "./hit-testing.js";
import { scrollSlices } from "./navigation.js";
import { computeDistance } from "./overlay.js";

const DRAG_THRESHOLD_PX = 3;
const WHEEL_STEP_PX = 40;

/** Pan, zoom and window `viewport` on pointer and wheel events. Taps, landmark drags and slice scrolling go to `editor`. */
export function bindGestures(viewport, editor) {
  const { element } = viewport;
  const pointers = new Map();
  let gesture = null;
  let tap = null;
  let wheelDelta = 0;

  const getEventPoint = ({ clientX, clientY }) => {
    const box = element.getBoundingClientRect();
    return { x: clientX - box.left, y: clientY - box.top };
  };

  function applyPinch(previousPoint, point, otherPoint) {
    viewport.panBy((point.x - previousPoint.x) / 2, (point.y - previousPoint.y) / 2);
    const midpoint = { x: (point.x + otherPoint.x) / 2, y: (point.y + otherPoint.y) / 2 };
    viewport.zoomBy(computeDistance(point, otherPoint) / computeDistance(previousPoint, otherPoint) || 1, midpoint);
  }

  element.addEventListener("pointerdown", (event) => {
    const start = getEventPoint(event);
    element.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, start);
    if (pointers.size > 1) {
      gesture?.drag?.cancel();
      gesture = null;
      return;
    }
    const [isTouch, isPrimaryButton] = [event.pointerType === "touch", event.button === 0];
    const isWindowing = event.button === 2 || (isPrimaryButton && editor.isWindowingMode);
    gesture = { start, isTouch, isPrimaryButton, isWindowing, drag: isPrimaryButton ? startDrag(editor, start, isTouch) : null, hasMoved: false };
  });

  element.addEventListener("pointermove", (event) => {
    const [previousPoint, point] = [pointers.get(event.pointerId), getEventPoint(event)];
    if (!previousPoint) return element.classList.toggle("over-landmark", isOverLandmark(editor, point));
    pointers.set(event.pointerId, point);
    if (pointers.size === 2) return applyPinch(previousPoint, point, [...pointers.values()].find((otherPoint) => otherPoint !== point));
    if (!gesture) return;
    gesture.hasMoved ||= computeDistance(point, gesture.start) > (gesture.isTouch ? 2 * DRAG_THRESHOLD_PX : DRAG_THRESHOLD_PX);
    if (!gesture.hasMoved) return;
    if (gesture.drag) gesture.drag.move(point);
    else if (gesture.isWindowing) viewport.adjustWindow(point.x - previousPoint.x, point.y - previousPoint.y);
    else viewport.panBy(point.x - previousPoint.x, point.y - previousPoint.y);
  });

  element.addEventListener("pointerup", (event) => {
    pointers.delete(event.pointerId);
    tap = gesture?.isPrimaryButton && !gesture.hasMoved ? gesture : null;
    gesture = null;
  });

  // Only "click" has the click count. The second click of a double click would place the next landmark.
  element.addEventListener("click", ({ detail: clickCount }) => {
    if (tap && clickCount < 2) handleTap(editor, tap.start, tap.isTouch);
    tap = null;
  });

  element.addEventListener("pointercancel", (event) => {
    pointers.delete(event.pointerId);
    gesture?.drag?.cancel();
    gesture = null;
  });

  element.addEventListener("wheel", (event) => {
    event.preventDefault();
    const deltaPx = event.deltaMode ? event.deltaY * WHEEL_STEP_PX : event.deltaY;
    if (event.ctrlKey || viewport.frame.stack.frames.length === 1) {
      return viewport.zoomBy(Math.exp(-Math.sign(deltaPx) * Math.min(Math.abs(deltaPx) / 100, 0.22)), getEventPoint(event));
    }
    wheelDelta += deltaPx;
    if (Math.abs(wheelDelta) < WHEEL_STEP_PX) return;
    scrollSlices(editor, Math.sign(wheelDelta));
    wheelDelta = 0;
    if (gesture?.drag) {
      gesture.hasMoved = true;
      gesture.drag.move(getEventPoint(event));
    }
  }, { passive: false });

  element.addEventListener("contextmenu", (event) => event.preventDefault());
}
