// BERT's tokenizer: lower case without accents, then the longest known pieces of each word.
const MOST_TOKENS = 256;
const WORD = /\p{Script=Han}|[\p{P}\p{S}]|[^\s\p{Script=Han}\p{P}\p{S}]+/gu;

export async function loadTokenizer(url) {
  const lines = (await (await fetch(url)).text()).split("\n");
  const ids = new Map(lines.map((piece, id) => [piece, id]));

  function piecesOf(word) {
    const pieces = [];
    for (let start = 0; start < word.length; ) {
      const piece = (end) => (start ? "##" : "") + word.slice(start, end);
      let end = word.length;
      while (end > start && !ids.has(piece(end))) end--;
      if (end === start) return ["[UNK]"];
      pieces.push(piece(end));
      start = end;
    }
    return pieces;
  }

  return (text) => {
    const words = text.toLowerCase().normalize("NFD").replace(/\p{Mn}/gu, "").match(WORD) ?? [];
    const pieces = words.flatMap(piecesOf).slice(0, MOST_TOKENS - 2);
    return ["[CLS]", ...pieces, "[SEP]"].map((piece) => ids.get(piece));
  };
}
