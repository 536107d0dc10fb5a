// The image stacks and the initial overlay of a job, loaded from the server.

import { callApi } from "../api.js";
import { createElement } from "../dom.js";
import { drawOverlay, isOnFrame } from "./overlay.js";
import { TileCache } from "./tiles.js";
import { Viewport } from "./viewport.js";

export class Scene {
  static async fromUrl(url) {
    return new Scene(await callApi("GET", url));
  }

  constructor({ stacks, initial_stack_index, overlay, base_landmarks, base_fields = {}, tile_url, tile_size }) {
    Object.assign(this, { stacks, overlay, initialStackIndex: initial_stack_index, baseLandmarksByStart: base_landmarks, baseFields: base_fields });
    this.tileCache = new TileCache(tile_url, tile_size);
    for (const stack of stacks) stack.frames.forEach((frame, index) => Object.assign(frame, { stack, index }));
  }

  findFrame(position) {
    return this.stacks.flatMap((stack) => stack.frames).find((frame) => isOnFrame(position, frame));
  }

  /** Return a viewport that shows `region` in `element`. `getOverlay` returns the overlay to draw. */
  createThumbnail(element, region, getOverlay) {
    const viewport = new Viewport(element, this.tileCache);
    element.append(createElement("span", { className: "caption" }, region.caption));
    viewport.onDraw = () => {
      const { annotations, landmarks } = getOverlay();
      const markers = region.is_full_image ? [] : Object.entries(landmarks).map(([name, position]) => ({ ...position, name, className: "" }));
      drawOverlay(viewport, { annotations, markers, isThumbnail: true });
    };
    viewport.showFrame(this.findFrame(region), region);
    return viewport;
  }
}
