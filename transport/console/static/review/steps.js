// A step of the review: a command, a host's edit, an undo or an outside change.

import { h } from "../dom.js";
import { badge, count, time, toneOf } from "../widgets.js";

const KINDS = { edit: "live", undo: "stop", outside: "wait" };

export const stepTone = ({ kind, status }) =>
  ["succeeded", "recorded"].includes(status) ? (KINDS[kind] ?? "good") : toneOf(status);

/** An edit's text begins with its tool, and an undo's is a command, so each says what it is. */
export function stepLabel({ kind, what }) {
  const lead = { command: "$", outside: "outside" }[kind];
  return h("span.what", lead && h(`span.lead.${kind}`, lead), h("code", { title: what }, what));
}

export function stepFacts({ who, kind, during, status, exit_code: exitCode, files, git, rebuilt }) {
  const runs = during.map((id) => id.slice(0, 8)).join(", ");
  const unknown = runs ? `a person, or ${runs} in the background` : "attributed to nobody";
  const facts = [
    kind === "outside" ? unknown : who,
    exitCode && `exit ${exitCode}`,
    files && count(files, "file"),
    git && "git",
    rebuilt && `${rebuilt.toLocaleString()} rebuilt`,
  ];
  const isPlain = ["succeeded", "recorded"].includes(status);
  return h("span.step-facts", !isPlain && badge(status), facts.filter(Boolean).join(" · "));
}

export function stepRow(entry, href) {
  const wrote = entry.files || entry.git || entry.rebuilt;
  return h(
    `a.moment.${stepTone(entry)}${wrote ? ".wrote" : ""}`,
    { href },
    time(entry.at_ms),
    h("span.mark"),
    stepLabel(entry),
    stepFacts(entry),
  );
}
