// Displays the two API responses that the administration pages need: a destination's test result and a new token.

import { navigateTo } from "./api.js";
import { $ } from "./dom.js";

document.addEventListener("api-success", (event) => {
  const { target: form, detail } = event;
  if (form.dataset.api.endsWith("/echo")) {
    event.preventDefault();
    const properties = {
      textContent: detail.answered ? "The test succeeded." : detail.reason,
      className: `status-text ${detail.answered ? "success" : "error"}`,
    };
    Object.assign(form.closest("tr").querySelector("[role=status]"), properties);
  } else if (form.closest("#add-token")) {
    event.preventDefault();
    $("#add-token").close();
    $("#secret").textContent = detail.token;
    $("#new-token").onclose = () => navigateTo();
    $("#new-token").showModal();
  }
});
