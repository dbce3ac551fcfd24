// The list of rollouts, its filters, and which rollout is open. All of that follows from the address.

const PAGE_SIZE = 25;
const MOST_CHOICES = 100;
const FILTERS = ["q", "show", "min", "max", "field", "value", "order"];
const ROUNDING = 1e-9;

const index = await unpack("index");
const listedById = new Map(index.rollouts.map((listed) => [listed.id, listed]));
const ofThisRun = index.rollouts.filter((listed) => !listed.parent_of);
const form = byId("filters");

const inTaskOrder = (a, b) => a.task - b.task || a.index - b.index;
// A masked reward is no score, so it is neither sorted nor filtered as one.
const scoreOf = (listed) => (listed.status === "scored" ? listed.reward : null);
const byScore = (sign) => (a, b) => (scoreOf(a) === null) - (scoreOf(b) === null) || sign * (scoreOf(a) - scoreOf(b));

const ORDERS = new Map([
  ["", { label: "By task", compare: inTaskOrder }],
  ["lowest", { label: "Lowest reward", compare: byScore(1) }],
  ["highest", { label: "Highest reward", compare: byScore(-1) }],
  ["longest", { label: "Longest", compare: (a, b) => b.tokens - a.tokens || b.turns - a.turns }],
]);

const KINDS = new Map([
  ["", { label: "All", has: () => true }],
  ["scored", { label: "Scored", has: (listed) => listed.status === "scored" }],
  ["truncated", { label: "Truncated", has: (listed) => listed.status === "scored" && listed.truncated }],
  ["masked", { label: "Masked", has: (listed) => listed.status === "masked" }],
  ["unscored", { label: "Without a reward", has: (listed) => listed.status === "unscored" }],
  ["failed", { label: "Failed", has: (listed) => listed.status === "failed" }],
]);
for (const { number, message } of index.failure_groups.slice(0, MOST_CHOICES)) {
  KINDS.set(`failure-${number}`, { label: message.slice(0, 90), has: (listed) => listed.group === number });
}

function setUpFilters() {
  for (const [value, { label, has }] of KINDS) {
    const count = ofThisRun.filter(has).length;
    if (count || !value) form.elements.show.add(new Option(`${label} (${count.toLocaleString("en")})`, value));
  }
  for (const [value, { label }] of ORDERS) form.elements.order.add(new Option(label, value));
  form.elements.field.add(new Option("Any", ""));
  const names = new Set(ofThisRun.flatMap((listed) => Object.keys(listed.fields)));
  for (const name of [...names].sort()) form.elements.field.add(new Option(name, name));
  // The texts are unpacked while the first word is typed.
  form.elements.q.addEventListener("focus", () => search(ofThisRun, [], hasRoomForTexts), { once: true });
  bindControls(form, (changed) => ["id", "with", "page", changed === "field" && "value"], show);
}

function valueOf(listed, field) {
  return Object.hasOwn(listed.fields, field) ? listed.fields[field] : undefined;
}

function suggestValues(field) {
  const values = new Set(ofThisRun.map((listed) => valueOf(listed, field)));
  values.delete(undefined);
  byId("values").replaceChildren(...[...values].slice(0, MOST_CHOICES).map((value) => new Option(value, value)));
}

// Choosing the rollouts

function isInRange(listed, { min, max }) {
  if (!min && !max) return true;
  const score = scoreOf(listed);
  if (score === null) return false;
  return (!min || score >= Number(min) - ROUNDING) && (!max || score <= Number(max) + ROUNDING);
}

// With no field, the value may be any field's. With no value, the field only has to be there.
function hasValue(listed, { field, value }) {
  if (!field) return !value || Object.values(listed.fields).includes(value);
  return value ? valueOf(listed, field) === value : valueOf(listed, field) !== undefined;
}

// Gives null if `isWanted` has turned false meanwhile.
async function choose(view, isWanted) {
  const kind = KINDS.get(view.show) ?? KINDS.get("");
  const order = ORDERS.get(view.order) ?? ORDERS.get("");
  const query = (view.q ?? "").trim();
  const terms = termsOf(query);
  let chosen = ofThisRun.filter((listed) => kind.has(listed) && isInRange(listed, view) && hasValue(listed, view));
  if (listedById.has(query)) {
    chosen = chosen.filter((listed) => listed.id === query);
  } else if (terms.length) {
    chosen = await search(chosen, terms, (share) => {
      if (isWanted()) byId("count").value = `Searching, ${Math.round(100 * share)}%`;
      return isWanted();
    });
  }
  return chosen && chosen.sort((a, b) => order.compare(a, b) || inTaskOrder(a, b));
}

// The list

function outcomeOf(listed) {
  if (listed.status === "failed") return "failed";
  if (listed.status === "unscored") return "no reward";
  const reward = String(Number(listed.reward.toPrecision(6)));
  return listed.status === "masked" ? `${reward}, masked` : `reward ${reward}`;
}

function drawListed(listed, address) {
  const size = counted(listed.turns, "turn") + (listed.truncated ? ", truncated" : "");
  const headline = make(
    "span",
    { className: "headline" },
    make("b", {}, listed.id),
    make("span", { className: `outcome ${classOf(listed)}` }, outcomeOf(listed)),
    make("small", {}, size),
  );
  const link = make("a", { href: addressOf({ ...address, id: listed.id }) }, headline);
  link.append(make("small", { dir: "auto" }, listed.preview));
  link.dataset.id = listed.id;
  return make("li", {}, link);
}

function showList(chosen, page, filters) {
  const first = (page - 1) * PAGE_SIZE;
  const onPage = chosen.slice(first, first + PAGE_SIZE);
  const [from, to, all] = [first + 1, first + onPage.length, chosen.length].map((each) => each.toLocaleString("en"));
  byId("list").replaceChildren(...onPage.map((listed) => drawListed(listed, filters)));
  byId("list").scrollTop = 0;
  byId("count").value = chosen.length ? `${from} to ${to} of ${all}` : "No rollout matches";
  for (const [id, target] of [["previous", page - 1], ["next", page + 1]]) {
    const exists = target >= 1 && (target - 1) * PAGE_SIZE < chosen.length;
    byId(id).ariaDisabled = !exists; // A disabled button would drop the keyboard's place.
    byId(id).onclick = exists ? () => (location.hash = addressOf({ ...filters, page: target })) : null;
  }
}

// The open rollout

function relativesOf(listed) {
  const isRelated = (other) => {
    if (listed.parent_of) return other.parent === listed.parent_of;
    return other.parent_of ? other.parent_of === listed.parent : other.task === listed.task;
  };
  const others = index.rollouts.filter((other) => other !== listed && isRelated(other));
  return others.sort((a, b) => !a.parent_of - !b.parent_of || inTaskOrder(a, b));
}

function drawRelatives(listed, beside, filters) {
  const links = relativesOf(listed).slice(0, MOST_CHOICES).map((other) => {
    const isBeside = other === beside;
    const href = addressOf({ ...filters, id: listed.id, with: !isBeside && other.id });
    return make("a", { href, ariaCurrent: isBeside, className: classOf(other) }, `${other.id}: ${outcomeOf(other)}`);
  });
  if (!links.length) return null;
  const title = make("span", {}, "Side by side with");
  return make("div", { className: "relatives", role: "group", ariaLabel: "Side by side with" }, title, links);
}

function drawNavigation(listed, chosen, page, filters) {
  const place = chosen.indexOf(listed);
  const linkTo = (other, label) => other && make("a", { href: addressOf({ ...filters, id: other.id }) }, label);
  return make(
    "nav",
    { ariaLabel: "Other rollouts" },
    make("a", { href: addressOf({ ...filters, page }) }, "Back to the list"),
    place >= 0 && [linkTo(chosen[place - 1], "Previous"), linkTo(chosen[place + 1], "Next")],
  );
}

async function drawDetail(listed, view, chosen, page, filters) {
  const beside = listedById.get(view.with);
  const rollout = await loadRollout(listed);
  const terms = termsOf(view.q ?? "");
  const outcome = make("bdi", { className: classOf(rollout) }, rollout.outcome);
  return [
    drawNavigation(listed, chosen, page, filters),
    make("h3", { tabIndex: -1 }, `Rollout ${rollout.id}: `, outcome),
    make("small", { className: "facts" }, rollout.facts.join(" · ")),
    drawRelatives(listed, beside, filters),
    ...(beside ? drawSideBySide([rollout, await loadRollout(beside)], terms) : drawRollout(rollout, terms)),
  ];
}

// From the address to the page

let latestRequest = 0;
let choice = { key: null, rollouts: [] };
let shownList = null;
let shownId = null;

function pageOf(view, chosen) {
  const place = chosen.indexOf(listedById.get(view.id));
  const wanted = place >= 0 ? Math.floor(place / PAGE_SIZE) + 1 : parseInt(view.page) || 1;
  return Math.max(1, Math.min(wanted, Math.ceil(chosen.length / PAGE_SIZE)));
}

// Returns whether it has finished, and no newer request has overtaken it.
async function show() {
  const request = ++latestRequest;
  const isWanted = () => request === latestRequest;
  const view = readAddress();
  const filters = Object.fromEntries(FILTERS.map((name) => [name, view[name]]));
  const key = addressOf(filters);
  setControls(form, view);
  byId("clear").hidden = !FILTERS.some((name) => form.elements[name].value);
  byId("rollouts").ariaBusy = true;

  if (choice.key !== key) {
    shownList = null;
    const rollouts = await choose(view, isWanted);
    if (!isWanted()) return false;
    choice = { key, rollouts };
    suggestValues(view.field);
  }
  const chosen = choice.rollouts;
  const page = pageOf(view, chosen);
  if (shownList !== `${key} ${page}`) showList(chosen, page, filters);
  shownList = `${key} ${page}`;

  // With no id, a wide screen shows the rollout that was open, or else the page's first.
  const onPage = chosen.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);
  const listed = view.id ? listedById.get(view.id) : (onPage.find((each) => each.id === shownId) ?? onPage[0]);
  const detail = listed ? await drawDetail(listed, view, chosen, page, filters) : view.id && drawMissing(view.id);
  if (!isWanted()) return false;
  shownId = listed?.id;
  byId("detail").replaceChildren(make("div", {}, detail));
  markCurrent(byId("list"), (link) => link.dataset.id === shownId);
  byId("rollouts").classList.toggle("is-open", Boolean(view.id));
  byId("rollouts").ariaBusy = false;
  return true;
}

function drawMissing(id) {
  const heading = make("h3", { tabIndex: -1 }, "This report has no rollout ", make("bdi", {}, id));
  return [make("nav", {}, make("a", { href: "#show=all" }, "Back to the list")), heading];
}

// After a link, the keyboard goes where the eye does.
async function follow() {
  const wasOpen = byId("rollouts").classList.contains("is-open");
  const isPaging = document.activeElement.matches(".pager button");
  if (!(await show()) || isPaging) return;
  const current = byId("list").querySelector("[aria-current=true]");
  if (readAddress().id) {
    goTo(byId("detail").querySelector("h3"), byId("detail"));
  } else if (wasOpen && current && readAddress().page) {
    current.focus();
  } else if (location.hash.length > 1) {
    goTo(byId("rollouts-title"));
  }
}

setUpFilters();
onLinks(follow);
await follow();
