"""The report's style, and the script of its transcript viewer. That puts all text in through `textContent`."""

STYLE = """
h2 { font-size: 1.15rem; margin: 1.6rem 0 .5rem }
.cards, .charts { display: flex; flex-wrap: wrap; gap: 1rem 2.5rem } .cards b { font-size: 1.5rem }
figure { margin: .8rem 0; flex: 1 1 18rem } .charts figure { max-width: 26rem } figcaption { opacity: .7 }
svg text { font-size: 11px; text-anchor: middle; fill: currentColor } .bar { fill: #4c84c4 }
path { stroke: #888; stroke-width: 2 } path.killed { stroke: #d33 } .failed { color: #d33 }
td:last-child { overflow-wrap: anywhere }
.viewer { display: grid; grid-template-columns: 24rem minmax(0, 1fr); gap: 1.5rem; align-items: start }
#list tr { cursor: pointer } #list tr:hover, #list tr[aria-selected=true] { background: #4c84c433 }
#list td { padding: .15rem .6rem } #find { width: 7rem }
.item { border-left: 4px solid #8886; margin: .5rem 0; padding: .1rem .7rem } .item.model { border-color: #4c84c4 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; max-height: 20rem; overflow: auto; font-size: 13px }
.strip { display: flex; gap: 1px; margin: .3rem 0 .8rem; font-size: 11px; color: #fff; text-align: center }
.strip span { min-width: 2px; height: 1.2rem; overflow: hidden; background: #8886 }
"""

SCRIPT = """
const $ = id => document.getElementById(id), PAGE = 25, cache = new Map();
const make = (tag, text, className = "") => Object.assign(document.createElement(tag), {textContent: text, className});
function unpacked(id) {
  const bytes = () => new Blob([Uint8Array.from(atob($(id).textContent), letter => letter.charCodeAt(0))]).stream();
  if (!cache.has(id)) cache.set(id, new Response(bytes().pipeThrough(new DecompressionStream("deflate"))).json());
  return cache.get(id);
}
const hues = new Map(), colour = version => {
  if (!hues.has(version)) hues.set(version, (212 + hues.size * 137) % 360);
  return `hsl(${hues.get(version)} 50% 45%)`;
};
const named = version => version === null ? "unknown" : version;

function strip(row) {
  if (row.untrainable) return [make("small", `Branch ${row.branch} is untrainable: ${row.untrainable}`, "failed")];
  const bar = make("div", "", "strip");
  for (const [length, isTrained, version] of row.segments) {
    const part = make("span", isTrained && version !== null ? `v${version}` : "");
    part.title = `${length} tokens, mask ${+isTrained}` + (isTrained ? `, weight version ${named(version)}` : "");
    part.style.flex = `${length} 1 0`;
    if (isTrained) part.style.background = colour(version);
    bar.append(part);
  }
  const count = wanted => row.segments.reduce((sum, each) => sum + (wanted || each[1] ? each[0] : 0), 0);
  const said = `Branch ${row.branch}: ${count(false)} of ${count(true)} tokens have mask 1 (coloured by version)`;
  return [make("small", said), bar];
}

let opened;
async function open(entry) {
  opened = entry;
  const rollout = (await unpacked(`chunk-${entry.chunk}`))[entry.at];
  if (opened !== entry) return;
  for (const row of $("list").rows) row.ariaSelected = row.entry === entry;
  const items = rollout.items.map(([label, text, isModel, tokens]) => {
    const item = make("div", "", isModel ? "item model" : "item");
    const trained = tokens && ` · ${tokens[0]} tokens with mask 1, weight version ${tokens[1].map(named).join(", ")}`;
    item.append(make("small", label + (trained || "")), make("pre", text));
    return item;
  });
  const title = `Rollout ${entry.id}: ` + (entry.failure ?? `reward ${entry.reward}`);
  $("transcript").replaceChildren(make("h3", title), ...rollout.rows.flatMap(strip), ...items);
}

unpacked("index").then(rows => {
  const all = rows.map(([task, index, reward, turns, size, note, failure, chunk, at]) =>
    ({id: `${task}-${index}`, task, index, reward, turns, size, note, failure, chunk, at}));
  const orders = {
    task: (a, b) => a.task - b.task || a.index - b.index,
    "lowest reward": (a, b) => (a.reward ?? Infinity) - (b.reward ?? Infinity) || 0,
    "highest reward": (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0,
    longest: (a, b) => b.size - a.size || b.turns - a.turns,
  };
  const kinds = {all: () => true, scored: it => !it.failure, failed: it => it.failure, flagged: it => it.note};
  for (const [id, names] of [["order", orders], ["kind", kinds]]) {
    $(id).append(...Object.keys(names).map(name => new Option(name)));
  }
  let shown, first;
  function turn(to) {
    first = Math.max(0, Math.min(to, (Math.ceil(shown.length / PAGE) - 1) * PAGE));
    $("list").replaceChildren(...shown.slice(first, first + PAGE).map(entry => {
      const row = Object.assign(make("tr", ""), {entry, tabIndex: 0, onclick: () => open(entry)});
      row.onkeydown = event => event.key === "Enter" && open(entry);
      const outcome = make("td", entry.failure ?? +entry.reward.toPrecision(4), entry.failure ? "failed" : "");
      row.append(make("td", entry.id), outcome, make("td", entry.failure ? "" : entry.turns), make("td", entry.note));
      return row;
    }));
    $("count").textContent = `${shown.length && first + 1} to ${first + $("list").rows.length} of ${shown.length}`;
    shown.length ? open(shown[first]) : $("transcript").replaceChildren();
  }
  function choose() {
    const wanted = $("find").value.trim();
    shown = all.filter(each => kinds[$("kind").value](each) && ["", `${each.task}`, each.id].includes(wanted));
    shown.sort(orders[$("order").value]);
    turn(0);
  }
  $("order").onchange = $("kind").onchange = $("find").oninput = choose;
  $("back").onclick = () => turn(first - PAGE);
  $("next").onclick = () => turn(first + PAGE);
  choose();
});
"""

CONTROLS = """<h2>Rollouts</h2>
<p><label>Show <select id="kind"></select></label> <label>Order <select id="order"></select></label>
<label>Task <input id="find" type="search"></label>
<button id="back">Previous</button> <button id="next">Next</button> <output id="count"></output></p>
<div class="viewer"><table><thead><tr><th>Id</th><th>Reward</th><th>Turns</th><th>Flag</th></tr></thead>
<tbody id="list"></tbody></table><div id="transcript"></div></div>
"""
