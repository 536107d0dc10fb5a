// Formats the field errors of an HTTP 422 response.

/** Return the visible label of the field `name` in `form`, or undefined. A group of options is labelled by its legend. */
function findLabel(form, name) {
  const field = form?.querySelector(`[name="${name}"]:enabled`);
  const isOption = field?.matches("[type=radio], [type=checkbox][value]");
  const label = isOption ? field.closest("fieldset")?.querySelector("legend") : field?.labels?.[0]?.querySelector("span");
  return label?.firstChild?.textContent.trim();
}

/** Return one sentence for each of `fieldErrors`. A field is named by its label in the optional `form`, else by its path. */
export function formatFieldErrors(fieldErrors, form) {
  const sentences = fieldErrors.map(({ loc, msg }) => {
    // The other segments are list indices and the members of union types.
    const path = loc.slice(1).filter((segment) => /^[a-z]\w*$/i.test(segment));
    const label = findLabel(form, path.join(".")) ?? path.join(" ").replaceAll("_", " ");
    const text = [label, msg.replace(/\.$/, "")].filter(Boolean).join(": ");
    return `${text[0].toUpperCase()}${text.slice(1)}.`;
  });
  return [...new Set(sentences)].join(" ");
}
