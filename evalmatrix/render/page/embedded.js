// The source of report.html. Its data comes after this script, so that the overview need not wait for it.

const parsed = new Promise((done) => addEventListener("DOMContentLoaded", done));
const unpacked = new Map();

async function unpack(id) {
  await parsed;
  const node = $(id);
  if (node.type === "application/json") return JSON.parse(node.textContent);
  const text = atob(node.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function unpackOnce(id) {
  if (!unpacked.has(id)) unpacked.set(id, unpack(id));
  return unpacked.get(id);
}

// A system prompt is left out: it is the same in every conversation.
function textsOf(record) {
  const said = record.messages.filter((m) => m.role !== "system").flatMap((m) => [m, ...m.calls]);
  const judged = record.criteria.filter((c) => c.status !== "met").flatMap((c) => [c.criterion_id, c.description, c.reason]);
  return [record.reason, ...said.map((part) => part.text), ...judged, ...record.criteria.map((c) => c.evidence)];
}

start({
  cases: () => unpack("cases"),

  async conversation(id, run) {
    const places = (await unpackOnce("places"))[run] ?? {};
    if (!Object.hasOwn(places, id)) return null;
    return (await unpackOnce(`chunk-${places[id]}`)).find((record) => record.id === id && record.run === run);
  },

  async search(query, signal) {
    await parsed;
    const pattern = patternOf(query);
    const hits = [];
    for (let chunk = 0; $(`chunk-${chunk}`) && !signal.aborted; chunk++) {
      for (const record of await unpack(`chunk-${chunk}`)) {
        if (record.run === index.run && pattern.test(textsOf(record).join("\0"))) hits.push(record.id);
      }
    }
    return hits;
  },
});
