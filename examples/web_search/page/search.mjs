import { load } from "./model.mjs";
import { loadTokenizer } from "./tokens.mjs";

const SHOWN = 5;
const [query, status, results, sentences] = ["query", "status", "results", "sentences"].map((id) => document.getElementById(id));
const [model, tokenize] = await Promise.all([load(), loadTokenizer("vocab.txt")]).catch((error) => {
  status.textContent = error.message;
  throw error;
});

// A unit vector: the direction of the sum over the tokens.
async function embed(text) {
  const ids = tokenize(text);
  const dims = [1, ids.length];
  const { last_hidden_state: hidden } = await model.run({
    input_ids: { data: ids, dims },
    attention_mask: { data: ids.map(() => 1), dims },
    token_type_ids: { data: ids.map(() => 0), dims },
  });
  const sum = new Float32Array(hidden.dims[2]);
  hidden.data.forEach((value, position) => (sum[position % sum.length] += value));
  const length = Math.hypot(...sum);
  return sum.map((value) => value / length);
}

const dot = (a, b) => a.reduce((total, value, position) => total + value * b[position], 0);
const vectors = new Map();

function row({ sentence, score }) {
  const item = document.createElement("li");
  item.append(Object.assign(document.createElement("meter"), { value: score, max: 0.7 }), sentence);
  return item;
}

async function search() {
  const lines = sentences.value.split("\n").filter((line) => line.trim());
  for (const line of lines) {
    if (!vectors.has(line)) vectors.set(line, await embed(line));
  }
  const start = performance.now();
  const wanted = await embed(query.value || query.placeholder);
  const elapsed = performance.now() - start;
  const scored = lines.map((sentence) => ({ sentence, score: dot(vectors.get(sentence), wanted) }));
  results.replaceChildren(...scored.sort((a, b) => b.score - a.score).slice(0, SHOWN).map(row));
  status.textContent = `${elapsed.toFixed(1)} ms on ${model.threads} ${model.threads > 1 ? "threads" : "thread"}`;
}

query.oninput = search;
sentences.onchange = search;
await search();
