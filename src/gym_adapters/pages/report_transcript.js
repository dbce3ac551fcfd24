// Draws one rollout, or two side by side. `terms` are the words of the search, which are marked.

const FOLDED_FROM = { characters: 4000, lines: 40 };
const FOLDED_START = { characters: 1500, lines: 14 };
const FOLDED_END = { characters: 600, lines: 6 };
const MOST_OPEN_CHARACTERS = 1000;
const VERSION_COLOURS = 3;
const MOST_MARKS = 300;
const MOST_OPEN_FIELDS = 8;

function marked(text, terms) {
  if (!terms.length) return [text];
  const longestFirst = [...terms].sort((a, b) => b.length - a.length);
  const literals = longestFirst.map((term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const pieces = [];
  let at = 0;
  for (const found of text.matchAll(new RegExp(literals.join("|"), "gi"))) {
    pieces.push(text.slice(at, found.index), make("mark", {}, found[0]));
    at = found.index + found[0].length;
    if (pieces.length === 2 * MOST_MARKS) break;
  }
  return [...pieces, text.slice(at)];
}

function hasATerm(text, terms) {
  return terms.some((term) => text.toLowerCase().includes(term));
}

// A cut must not fall between the two halves of an emoji.
function cutAt(text, place) {
  return /[\udc00-\udfff]/.test(text[place]) ? place + 1 : place;
}

function startOf(text, { characters, lines }) {
  return text.slice(0, cutAt(text, characters)).split("\n").slice(0, lines).join("\n");
}

function endOf(text, { characters, lines }) {
  return text.slice(cutAt(text, Math.max(text.length - characters, 0))).split("\n").slice(-lines).join("\n");
}

// The middle of a long text is folded away, unless the search has found something that the ends do not show.
function drawText(text, terms) {
  const block = (shown) => make("pre", { dir: "auto" }, marked(shown, terms));
  if (startOf(text, FOLDED_FROM) === text) return block(text);
  const start = startOf(text, FOLDED_START);
  const end = endOf(text.slice(start.length), FOLDED_END);
  const unseen = terms.filter((term) => !hasATerm(`${start}\n${end}`, [term]));
  if (hasATerm(text, unseen)) return block(text);

  const hidden = counted(text.length - start.length - end.length, "more character");
  const button = make("button", { type: "button", className: "more" }, `Show ${hidden}`);
  const folded = make("div", {}, block(start), button, block(end));
  button.addEventListener("click", () => {
    const whole = Object.assign(block(text), { tabIndex: -1 });
    folded.replaceWith(whole);
    whole.focus({ preventScroll: true });
  });
  return folded;
}

function drawPart(part, terms) {
  if (typeof part === "string") return drawText(part, terms);
  return make("img", { src: byId(`image-${part.image}`).textContent, alt: "An image of this rollout" });
}

function drawEntry(entry, terms) {
  const isEmpty = entry.parts.every((part) => part === "");
  return make(
    "div",
    { className: `entry ${entry.kind}${entry.is_model ? " model" : ""}` },
    make("small", {}, make("bdi", {}, entry.label), isEmpty && " (empty)"),
    entry.parts.map((part) => drawPart(part, terms)),
  );
}

function drawTurn(rollout, turn, entries, terms) {
  const notes = turn === null ? [] : rollout.turns[turn].map((note) => make("bdi", {}, note));
  const heading = make("h4", { className: "turn" }, turn === null ? "Prompt" : `Turn ${turn}`, notes);
  return make("section", {}, heading, entries.map((entry) => drawEntry(entry, terms)));
}

function byTurn(entries) {
  const turns = new Map();
  for (const entry of entries) {
    if (!turns.has(entry.turn)) turns.set(entry.turn, []);
    turns.get(entry.turn).push(entry);
  }
  return turns;
}

function drawTurns(rollout, entries, terms) {
  return [...byTurn(entries)].map(([turn, own]) => drawTurn(rollout, turn, own, terms));
}

function drawFailure(rollout, terms, isAfterTranscript = false) {
  if (!rollout.failure) return null;
  const { kind, stage, message } = rollout.failure;
  const cause = stage ? `${kind}, in the stage “${stage}”` : kind;
  const label = isAfterTranscript ? "The last attempt failed here" : cause;
  return drawEntry({ kind: "failure", label, parts: [message] }, terms);
}

function drawSection(section, terms) {
  const texts = section.fields.map(([, value]) => value).filter((value) => typeof value === "string");
  const isShort = section.fields.length <= MOST_OPEN_FIELDS && texts.join("").length < MOST_OPEN_CHARACTERS;
  const open = !section.is_detail && (isShort || texts.some((text) => hasATerm(text, terms)));
  const fields = section.fields.flatMap(([name, value]) => [
    make("dt", {}, make("bdi", {}, name)),
    make("dd", {}, drawPart(value, terms)),
  ]);
  const summary = make("summary", {}, section.title, make("span", {}, ` (${section.fields.length})`));
  return make("details", { open }, summary, make("dl", {}, fields));
}

function drawTrainingRow(row) {
  const versions = [...new Set(row.segments.filter(([, isTrained]) => isTrained).map(([, , version]) => version))];
  const colourOf = (version) => `version-${versions.indexOf(version) % VERSION_COLOURS}`;
  const known = versions.filter((version) => version !== null);
  const legend = known.map((version) => make("bdi", { className: `key ${colourOf(version)}` }, `v${version}`));
  const runs = row.segments.map(([length, isTrained, version]) => {
    const run = make("span");
    const weights = isTrained ? `, weight version ${version ?? "unknown"}` : "";
    run.title = `${counted(length, "token")}, mask ${Number(isTrained)}${weights}`;
    run.style.flex = `${length} 1 0`;
    if (isTrained) run.className = `trained ${colourOf(version)}`;
    return run;
  });
  const strip = runs.length > 0 && make("div", { className: "strip" }, runs);
  return make("div", {}, make("small", {}, row.summary, legend), strip);
}

function drawRollout(rollout, terms) {
  const hasNoSteps = rollout.entries.every((entry) => entry.turn === null);
  return [
    drawFailure(rollout, terms),
    ...rollout.sections.map((section) => drawSection(section, terms)),
    ...rollout.training_rows.map(drawTrainingRow),
    ...drawTurns(rollout, rollout.entries, terms),
    hasNoSteps ? make("p", {}, make("small", {}, "It has no reply of the model.")) : drawFailure(rollout, [], true),
  ];
}

function sharedLength(one, other) {
  const saidIn = (entry) => JSON.stringify([entry.label, entry.parts, entry.turn]);
  const first = one.findIndex((entry, at) => at === other.length || saidIn(entry) !== saidIn(other[at]));
  return first === -1 ? one.length : first;
}

// What the two have in common is folded away. From there on, each row holds one turn of both.
function drawSideBySide(both, terms) {
  const pair = (draw) => make("div", { className: "pair" }, both.map((each, side) => make("div", {}, draw(each, side))));
  const shared = sharedLength(both[0].entries, both[1].entries);
  const rests = both.map((each) => byTurn(each.entries.slice(shared)));
  const turns = [...new Set(rests.flatMap((rest) => [...rest.keys()]))].sort((a, b) => (a ?? -1) - (b ?? -1));

  let parting = "The two transcripts are the same.";
  if (turns.length) parting = turns[0] === null ? "They part in the prompt." : `They part in turn ${turns[0]}.`;
  const sharedSize = make("span", {}, ` (${counted(shared, "item")})`);
  const beginning = drawTurns(both[0], both[0].entries.slice(0, shared), terms);
  const heads = pair((each) => [make("b", {}, `${each.id} `), make("bdi", { className: classOf(each) }, each.outcome)]);
  heads.classList.add("heads");
  const sectionsOf = (each) => each.sections.filter((section) => !section.is_detail);
  return [
    shared > 0 && make("details", { className: "shared" }, make("summary", {}, "In common", sharedSize), beginning),
    make("p", { className: "parting" }, parting),
    heads,
    ...turns.map((turn) => pair((each, side) => rests[side].has(turn) && drawTurn(each, turn, rests[side].get(turn), terms))),
    pair((each) => [drawFailure(each, terms), ...sectionsOf(each).map((section) => drawSection(section, terms))]),
  ];
}

function classOf(rollout) {
  return rollout.status === "failed" ? "bad" : "";
}
