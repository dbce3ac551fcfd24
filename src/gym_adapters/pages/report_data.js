// Unpacks and searches the rollouts. gym_core/seeing/packing.py has their layout.

const MOST_CHUNKS_KEPT = 4;
const MOST_CHARACTERS_KEPT = 100e6;

const keptChunks = new Map();
const keptTexts = new Map();
let keptCharacters = 0;

function bytesOf(base64) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(base64);
  const letters = atob(base64);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < letters.length; at++) bytes[at] = letters.charCodeAt(at);
  return bytes;
}

function unpack(id) {
  const packed = new Response(bytesOf(byId(id).textContent)).body;
  return new Response(packed.pipeThrough(new DecompressionStream("deflate"))).json();
}

async function loadRollout(listed) {
  if (!keptChunks.has(listed.chunk)) {
    if (keptChunks.size === MOST_CHUNKS_KEPT) keptChunks.delete(keptChunks.keys().next().value);
    keptChunks.set(listed.chunk, unpack(`chunk-${listed.chunk}`));
  }
  return (await keptChunks.get(listed.chunk))[listed.at];
}

// Words, and phrases in double quotes.
function termsOf(query) {
  const found = query.toLowerCase().matchAll(/"([^"]+)"?|[^\s"]+/g);
  return [...found].map(([word, phrase]) => phrase ?? word);
}

// Tools and settings are left out: every rollout has the same, so their words would match all.
function searchedTextOf(rollout) {
  const said = rollout.entries.flatMap((entry) => (entry.kind === "call" ? [entry.label, ...entry.parts] : entry.parts));
  const fields = rollout.sections.flatMap((section) => (section.is_detail ? [] : section.fields));
  const parts = [...said, ...fields.map(([, value]) => value), rollout.failure?.kind, rollout.failure?.message];
  const texts = parts.filter((part) => typeof part === "string");
  return texts.join("\n").toLowerCase();
}

const hasRoomForTexts = () => keptCharacters < MOST_CHARACTERS_KEPT;

async function searchedTextsOf(chunk) {
  if (keptTexts.has(chunk)) return keptTexts.get(chunk);
  const unpacking = unpack(`chunk-${chunk}`).then((rollouts) => rollouts.map(searchedTextOf));
  if (hasRoomForTexts()) {
    keptTexts.set(chunk, unpacking);
    const texts = await unpacking;
    keptCharacters += texts.reduce((sum, text) => sum + text.length, 0);
  }
  return unpacking;
}

// Those of `candidates` that have every term. They are in the index's order, so each chunk is unpacked once.
// `goesOn` is told the share that is done, and the search gives null if it says no.
async function search(candidates, terms, goesOn) {
  const found = [];
  let chunk, texts;
  for (const [done, listed] of candidates.entries()) {
    if (listed.chunk !== chunk) {
      chunk = listed.chunk;
      texts = await searchedTextsOf(chunk);
      if (!goesOn(done / candidates.length)) return null;
    }
    if (terms.every((term) => texts[listed.at].includes(term))) found.push(listed);
  }
  return found;
}
