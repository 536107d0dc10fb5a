// Loads the metrics of a model comparison after the page has rendered.

import { sendRequest } from "./api.js";
import { $, createElement } from "./dom.js";

const container = $("#comparison");
try {
  container.innerHTML = await (await sendRequest(container.dataset.url)).text(); // The server escapes this HTML.
} catch (error) {
  container.replaceChildren(createElement("p", { className: "notice error", role: "alert" }, error.message));
}
