// Chooses which workloads are listed, and which one is open. Both follow from the address.

const FILTERS = ["kind", "domain", "status"];

const form = byId("filters");
const rows = [...byId("list").children];
const idOf = (row) => row.firstElementChild.dataset.id;

// Letters and digits are words of their own, so that "aime25", "aime_25" and "AIME 25" are the same.
function wordsOf(text) {
  return text.toLowerCase().match(/[\p{L}\p{M}]+|\p{N}+/gu) ?? [];
}

// 0 unless it has every word. A word in its name counts for more, and a whole one for most.
function relevanceOf(row, words) {
  const { name, about } = row.dataset;
  let relevance = 1;
  for (const word of words) {
    if (wordsOf(name).includes(word)) relevance += 2;
    else if (name.includes(word)) relevance += 1;
    else if (!about.includes(word)) return 0;
  }
  return relevance;
}

function choose(view) {
  const words = wordsOf(view.q ?? "");
  const fitting = rows.filter((row) => FILTERS.every((name) => !view[name] || row.dataset[name] === view[name]));
  const ranked = fitting.map((row) => ({ row, relevance: relevanceOf(row, words) }));
  ranked.sort((a, b) => b.relevance - a.relevance);
  return ranked.filter(({ relevance }) => relevance).map(({ row }) => row);
}

let shownId = null;

function show() {
  const { id, at, ...view } = readAddress();
  const chosen = choose(view);
  setControls(form, view);
  byId("list").replaceChildren(...chosen);
  byId("count").value = chosen.length ? `${chosen.length} of ${rows.length}` : "No workload matches";

  // With no id, a wide screen shows the workload that was open, or else the first.
  const listed = chosen.map(idOf);
  shownId = id || (listed.includes(shownId) ? shownId : listed[0]);
  const articles = [...document.querySelectorAll("article[data-id]")];
  for (const article of articles) article.hidden = article.dataset.id !== shownId;
  byId("missing").hidden = !id || articles.some((article) => !article.hidden);
  byId("detail").hidden = !shownId;
  byId("catalog").classList.toggle("is-open", Boolean(id));

  for (const link of document.querySelectorAll("a[data-id]")) link.href = addressOf({ ...view, id: link.dataset.id });
  byId("back").href = addressOf({ ...view, at: "list" }); // A bare "#" would scroll to the top.
  markCurrent(byId("list"), (link) => link.dataset.id === shownId);
}

// After a link, the keyboard goes where the eye does.
function follow() {
  show();
  if (readAddress().id) goTo(document.querySelector("article:not([hidden]) h2"), byId("detail"));
  else byId("list").querySelector("[aria-current=true]")?.focus();
}

bindControls(form, () => ["id", "at"], show);
onLinks(follow);
if (readAddress().id) follow();
else show();
