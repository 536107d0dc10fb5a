// Displays one frame. Image coordinates follow DICOM: columns and rows, with the origin at the outer corner of the first pixel.

import { computeAutoWindow, TileCanvas } from "./tiles.js";

const MAX_ZOOM = 48;
const IDENTITY_MATRIX = [1, 0, 0, 1, 0, 0];

export const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

export function computeBounds(points) {
  const [xs, ys] = [points.map((point) => point.x), points.map((point) => point.y)];
  return { left: Math.min(...xs), top: Math.min(...ys), right: Math.max(...xs), bottom: Math.max(...ys) };
}

export function clamp(value, min, max) {
  return Math.min(Math.max(value, min), max);
}

function getCorners(width, height) {
  return [{ x: 0, y: 0 }, { x: width, y: 0 }, { x: 0, y: height }, { x: width, y: height }];
}

function createPolygon(vertices) {
  return new Path2D(`M${vertices.join("L")}Z`);
}

export class Viewport {
  frame = null;
  quarterTurns = 0;
  /** The `{low, high}` pixel values that are displayed as black and white. */
  window = null;
  /** Called with this viewport after the image is drawn, to update `svg`. */
  onDraw = () => {};
  /** The `{image, frame, fragments}` of a simulated osteotomy, or null. Each fragment has a polygon and an affine matrix. */
  simulation = null;

  #centre = { x: 0, y: 0 };
  #zoom = 1;
  #region = null;
  #needsAutoWindow = true;
  #hasManualWindow = false;
  #isRedrawScheduled = false;
  #tileCanvases = [new TileCanvas(), new TileCanvas()];

  constructor(element, tileCache) {
    this.element = element;
    this.tileCache = tileCache;
    this.canvas = document.createElement("canvas");
    this.svg = document.createElementNS(SVG_NAMESPACE, "svg");
    this.svg.setAttribute("aria-hidden", "true");
    element.prepend(this.canvas, this.svg);
    element.setAttribute("aria-busy", "true");
    new ResizeObserver(() => (this.#region ? this.#fitRegion() : this.requestRedraw())).observe(element);
  }

  get size() {
    return { x: this.element.clientWidth, y: this.element.clientHeight };
  }

  /** The parts of the current frame that are displayed at another position. */
  get fragments() {
    const { simulation, frame } = this;
    return simulation?.image === frame.image && simulation.frame === frame.frame ? simulation.fragments : [];
  }

  /** The transform from image coordinates to square pixels in display orientation. */
  get orientationMatrix() {
    const [[a, c], [b, d]] = this.frame.display_matrix;
    return new DOMMatrix().rotate(90 * this.quarterTurns).multiply(new DOMMatrix([a, b, c, d, 0, 0]));
  }

  /** The transform from image coordinates to screen coordinates within the element. */
  get matrix() {
    const translation = new DOMMatrix().translate(this.size.x / 2, this.size.y / 2);
    return translation.scale(this.#zoom).multiply(this.orientationMatrix).translate(-this.#centre.x, -this.#centre.y);
  }

  toImagePoint(screenPoint) {
    const { x, y } = this.matrix.inverse().transformPoint(screenPoint);
    return { x, y };
  }

  /** Return whether the image point is displayed at least `marginPx` inside the element. */
  containsPoint(imagePoint, marginPx = 0) {
    const { x, y } = this.matrix.transformPoint({ x: imagePoint.x, y: imagePoint.y });
    return Math.min(x, y, this.size.x - x, this.size.y - y) >= marginPx;
  }

  /** Show `margin` times the extent of `points`, and at least `min_size` pixels. The default region is the entire frame. */
  showFrame(frame, { points = getCorners(frame.columns, frame.rows), margin = 1.02, min_size: minSize = 1 } = {}) {
    if (frame.stack !== this.frame?.stack) [this.window, this.#hasManualWindow, this.quarterTurns] = [null, false, 0];
    this.frame = frame;
    this.#region = { points, margin, minSize };
    this.refreshWindow();
    this.#fitRegion();
  }

  /** Show another slice without changing the pan, zoom or window. */
  scrollTo(frame) {
    this.frame = frame;
    this.requestRedraw();
  }

  rotateClockwise() {
    this.quarterTurns = (this.quarterTurns + 1) % 4;
    this.showFrame(this.frame);
  }

  /** Return the size of the bounding box of `points` in display orientation, and its centre in image coordinates. */
  #computeExtent(points) {
    const { orientationMatrix } = this;
    const { left, top, right, bottom } = computeBounds(points.map((point) => orientationMatrix.transformPoint(point)));
    return { x: right - left, y: bottom - top, centre: orientationMatrix.inverse().transformPoint({ x: (left + right) / 2, y: (top + bottom) / 2 }) };
  }

  #fitRegion() {
    const { points, margin, minSize } = this.#region;
    const { x, y, centre } = this.#computeExtent(points);
    this.#centre = centre;
    this.#zoom = Math.min(this.size.x / (x * margin), this.size.y / (y * margin), Math.min(this.size.x, this.size.y) / minSize) || 1;
    this.requestRedraw();
  }

  centreOn({ x, y }) {
    this.#centre = { x: clamp(x, 0, this.frame.columns), y: clamp(y, 0, this.frame.rows) };
    this.#region = null;
    this.requestRedraw();
  }

  panBy(dx, dy) {
    this.centreOn(this.toImagePoint({ x: this.size.x / 2 - dx, y: this.size.y / 2 - dy }));
  }

  zoomBy(factor, screenPivot = { x: this.size.x / 2, y: this.size.y / 2 }) {
    const imagePivot = this.toImagePoint(screenPivot);
    const frameExtent = this.#computeExtent(getCorners(this.frame.columns, this.frame.rows));
    this.#zoom = clamp(this.#zoom * factor, 0.5 * Math.min(this.size.x / frameExtent.x, this.size.y / frameExtent.y), MAX_ZOOM);
    const shiftedPivot = this.matrix.transformPoint(imagePivot);
    this.panBy(screenPivot.x - shiftedPivot.x, screenPivot.y - shiftedPivot.y);
  }

  /** Adjust the window by a drag in screen pixels. A positive `dx` increases the width, and a positive `dy` raises the level. */
  adjustWindow(dx, dy) {
    if (!this.window) return;
    const { low, high } = this.window;
    const [centre, halfWidth] = [(low + high) / 2 + (dy * (high - low)) / 400, ((high - low) / 2) * Math.exp(dx / 250)];
    this.window = { low: centre - halfWidth, high: centre + halfWidth };
    [this.#hasManualWindow, this.#needsAutoWindow] = [true, false];
    this.requestRedraw();
  }

  /** Recompute the window from the visible pixels, unless the user has set it. */
  refreshWindow() {
    this.#needsAutoWindow = !this.#hasManualWindow;
    this.requestRedraw();
  }

  resetWindow() {
    this.#hasManualWindow = false;
    this.refreshWindow();
  }

  requestRedraw() {
    if (this.#isRedrawScheduled || !this.frame) return;
    this.#isRedrawScheduled = true;
    requestAnimationFrame(() => {
      this.#isRedrawScheduled = false;
      if (!this.size.x || !this.size.y) return;
      this.#drawImage();
      this.onDraw(this);
    });
  }

  /** Return the visible tiles of the pyramid level `level`, and the visible box in pixels of that level. */
  #getVisibleLayer(level) {
    const { frame, tileCache } = this;
    const corners = getCorners(this.size.x, this.size.y).map((corner) => this.toImagePoint(corner));
    const sourceCorners = this.fragments.flatMap(({ matrix }) => corners.map((corner) => new DOMMatrix(matrix).inverse().transformPoint(corner)));
    const bounds = computeBounds([...corners, ...sourceCorners]);
    const [left, right] = [bounds.left, bounds.right].map((x) => clamp(x, 0, frame.columns - 1) / 2 ** level);
    const [top, bottom] = [bounds.top, bounds.bottom].map((y) => clamp(y, 0, frame.rows - 1) / 2 ** level);
    const tiles = [];
    for (let row = Math.floor(top / tileCache.tileSize); row <= bottom / tileCache.tileSize; row++) {
      for (let column = Math.floor(left / tileCache.tileSize); column <= right / tileCache.tileSize; column++) {
        tiles.push(tileCache.getTile(frame, level, column, row));
      }
    }
    return { level, tiles, box: { left, top, right, bottom } };
  }

  #drawImage() {
    const { frame, canvas, element } = this;
    const coarsestLevel = this.tileCache.getCoarsestLevel(frame);
    const magnification = this.#zoom * devicePixelRatio * Math.max(...frame.display_matrix.flat().map(Math.abs));
    const detailLayer = this.#getVisibleLayer(clamp(Math.floor(-Math.log2(magnification)), 0, coarsestLevel));
    const missingTiles = detailLayer.tiles.filter((tile) => !tile.pixels);
    const layers = missingTiles.length && this.window ? [this.#getVisibleLayer(coarsestLevel), detailLayer] : [detailLayer];
    for (const tile of layers.flatMap((layer) => layer.tiles)) {
      if (!tile.pixels && !tile.error) tile.settled.then(() => this.requestRedraw());
    }
    if (this.#needsAutoWindow && !missingTiles.length) [this.window, this.#needsAutoWindow] = [computeAutoWindow(detailLayer.tiles, detailLayer.box), false];
    element.dataset.error = missingTiles.find((tile) => tile.error)?.error ?? "";
    element.dataset.level = detailLayer.level;
    element.setAttribute("aria-busy", missingTiles.length > 0 && !element.dataset.error);

    // Use the integer client size. The element's fractional size would scale the image relative to the SVG overlay.
    Object.assign(canvas.style, { width: `${this.size.x}px`, height: `${this.size.y}px` });
    canvas.width = Math.round(this.size.x * devicePixelRatio);
    canvas.height = Math.round(this.size.y * devicePixelRatio);
    const context = canvas.getContext("2d");
    context.setTransform(new DOMMatrix().scale(canvas.width / this.size.x, canvas.height / this.size.y).multiply(this.matrix));
    context.imageSmoothingQuality = "high";
    if (!this.window) return;
    const frameOutline = createPolygon([[0, 0], [frame.columns, 0], [frame.columns, frame.rows], [0, frame.rows]]);
    const drawRegion = (outline, matrix) => {
      context.save();
      context.transform(...matrix);
      context.clip(frameOutline);
      context.clip(outline);
      for (const layer of layers) this.#drawLayer(context, layer, this.#tileCanvases[Number(layer === detailLayer)]);
      context.restore();
    };
    drawRegion(frameOutline, IDENTITY_MATRIX);
    for (const { region } of this.fragments) context.fill(createPolygon(region));
    for (const { region, matrix } of this.fragments) drawRegion(createPolygon(region), matrix);
  }

  #drawLayer(context, { level, tiles }, tileCanvas) {
    const loadedTiles = tiles.filter((tile) => tile.pixels);
    if (!loadedTiles.length) return;
    tileCanvas.drawTiles(loadedTiles, this.window);
    this.canvas.classList.add("painted");
    const box = [tileCanvas.left, tileCanvas.top, tileCanvas.canvas.width, tileCanvas.canvas.height];
    context.drawImage(tileCanvas.canvas, ...box.map((length) => length * 2 ** level));
  }
}
