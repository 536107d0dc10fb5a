// Fetches, caches and windows the tiles of an image pyramid.

import { sendRequest } from "../api.js";

const MAX_CACHED_TILES = 256;
const RETRY_DELAY_MS = 5000;

/** A least-recently-used cache that fetches tiles on demand. */
export class TileCache {
  #tiles = new Map();

  constructor(url, tileSize) {
    this.url = url;
    this.tileSize = tileSize;
  }

  /** Return the pyramid level at which `frame` fits in one tile. Each level has half the resolution of the previous one. */
  getCoarsestLevel(frame) {
    return Math.max(0, Math.ceil(Math.log2(Math.max(frame.rows, frame.columns) / this.tileSize)));
  }

  /** Return a tile. It has either `pixels` or `error` after its `settled` promise resolves. */
  getTile(frame, level, column, row) {
    const key = String(new URLSearchParams({ image: frame.image, frame: frame.frame, level, column, row }));
    const tile = this.#tiles.get(key) ?? this.#fetchTile(key, column, row);
    this.#tiles.delete(key);
    this.#tiles.set(key, tile);
    if (this.#tiles.size > MAX_CACHED_TILES) this.#tiles.delete(this.#tiles.keys().next().value);
    return tile;
  }

  #fetchTile(key, column, row) {
    const tile = { key, left: column * this.tileSize, top: row * this.tileSize };
    tile.settled = sendRequest(`${this.url}?${key}`)
      .then((response) => response.arrayBuffer())
      .then((buffer) => {
        const [width, height, intercept, slope] = new Float32Array(buffer, 0, 4);
        Object.assign(tile, { width, height, intercept, slope, pixels: new Uint16Array(buffer, 16) });
      })
      .catch((error) => {
        tile.error = error.message;
        setTimeout(() => this.#tiles.delete(key), RETRY_DELAY_MS);
      });
    return tile;
  }
}

/** Combines tiles of one level on one canvas, so that scaling shows no seams between them. */
export class TileCanvas {
  canvas = document.createElement("canvas");
  #contentKey = "";

  drawTiles(tiles, { low, high }) {
    const contentKey = [low, high, ...tiles.map((tile) => tile.key)].join();
    if (contentKey === this.#contentKey) return;
    this.#contentKey = contentKey;
    this.left = Math.min(...tiles.map((tile) => tile.left));
    this.top = Math.min(...tiles.map((tile) => tile.top));
    this.canvas.width = Math.max(...tiles.map((tile) => tile.left + tile.width)) - this.left;
    this.canvas.height = Math.max(...tiles.map((tile) => tile.top + tile.height)) - this.top;
    const context = this.canvas.getContext("2d");
    for (const tile of tiles) context.putImageData(applyWindow(tile, low, high), tile.left - this.left, tile.top - this.top);
  }
}

/** Return a tile as `ImageData`, with the value `low` mapped to black and `high` to white. */
function applyWindow({ width, height, intercept, slope, pixels }, low, high) {
  const imageData = new ImageData(width, height);
  const { data } = imageData;
  const gain = (255 * slope) / (high - low);
  const offset = (255 * (intercept - low)) / (high - low);
  for (let pixelIndex = 0, byteIndex = 0; pixelIndex < pixels.length; pixelIndex++, byteIndex += 4) {
    data[byteIndex] = data[byteIndex + 1] = data[byteIndex + 2] = pixels[pixelIndex] * gain + offset;
    data[byteIndex + 3] = 255;
  }
  return imageData;
}

/** Compute a window for a box given in pixels of the tiles' level. Percentiles exclude outliers such as borders and lead markers. */
export function computeAutoWindow(tiles, { left, top, right, bottom }) {
  const stride = Math.max(1, Math.floor(Math.sqrt(((right - left) * (bottom - top)) / 10000)));
  const values = [];
  for (const tile of tiles) {
    const [width, height] = [Math.min(tile.width, right - tile.left), Math.min(tile.height, bottom - tile.top)];
    for (let y = Math.max(0, Math.floor(top - tile.top)); y < height; y += stride) {
      for (let x = Math.max(0, Math.floor(left - tile.left)); x < width; x += stride) {
        values.push(tile.intercept + tile.slope * tile.pixels[y * tile.width + x]);
      }
    }
  }
  const sortedValues = Float32Array.from(values).sort();
  const [low, high] = [0.005, 0.995].map((quantile) => sortedValues[Math.floor(quantile * sortedValues.length)] ?? 0);
  return { low, high: high > low ? low + 1.06 * (high - low) : low + 1 };
}
