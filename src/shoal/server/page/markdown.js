// Markdown as DOM nodes. Nothing here parses HTML, so a reply cannot bring markup of its own.

/** A stretch of a reply that knows which of its characters were accepted drafts. */
export class Tinted {
  constructor(text = "", drafted = "") {
    this.text = text;
    this.drafted = drafted; // a "1" or "0" for each character
  }

  append(text, drafted) {
    this.text += text;
    this.drafted += (drafted ? "1" : "0").repeat(text.length);
  }

  slice(start, end) {
    return new Tinted(this.text.slice(start, end), this.drafted.slice(start, end));
  }

  group(match, index) {
    return this.slice(...match.indices[index]);
  }

  /** The first group of every match. */
  all(pattern) {
    return [...this.text.matchAll(pattern)].map((match) => this.group(match, 1));
  }

  without(pattern) {
    const kept = new Tinted();
    let from = 0;
    for (const match of [...this.text.matchAll(pattern), { index: Infinity, 0: "" }]) {
      kept.text += this.text.slice(from, match.index);
      kept.drafted += this.drafted.slice(from, match.index);
      from = match.index + match[0].length;
    }
    return kept;
  }

  nodes() {
    return [...this.drafted.matchAll(/1+|0+/g)].map(({ 0: run, index }) => {
      const text = this.text.slice(index, index + run.length);
      return run[0] === "1" ? element("mark", [text]) : text;
    });
  }
}

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

const BULLET = String.raw`(?:[-*+]|\d+[.)]) +`;
const OPENS_BLOCK = String.raw` *\x60{3}| *~~~|#{1,6} |>| *${BULLET}|\|`;
const block = (source) => new RegExp(source, "dy");

// Tried in order at the start of each block. A fence that is still open runs to the end.
const BLOCKS = [
  [/\s*\n/dy, () => ""],
  [/ *(`{3,}|~{3,})[^\n`]*(?:\n|$)([^]*?)(?:\n? *(?<=\n *)\1[`~]* *(?:\n|$)|$)/dy, codeBlock],
  [/(#{1,6}) +(.*)/dy, (s, m) => element(`h${Math.max(2, m[1].length)}`, inline(s.group(m, 2)))],
  [/(?:-{3,}|\*{3,}) *(?:\n|$)/dy, () => element("hr")],
  [/(?:>.*\n?)+/dy, (s, m) => element("blockquote", markdown(s.group(m, 0).without(/^> ?/gm)))],
  [/(\|.*)\n\|[ :|-]+\n((?:\|.*\n?)*)/dy, table],
  [block(String.raw`(?: *(?:[-*+]) +.*(?:\n+ +\S.*)*\n*)+`), (s, m) => list("ul", s.group(m, 0))],
  [block(String.raw`(?: *\d+[.)] +.*(?:\n+ +\S.*)*\n*)+`), (s, m) => list("ol", s.group(m, 0))],
  [
    block(String.raw`[^\n]+(?:\n(?!${OPENS_BLOCK})[^\n]+)*`),
    (s, m) => element("p", inline(s.group(m, 0))),
  ],
];

export function markdown(source) {
  const nodes = [];
  for (let at = 0; at < source.text.length; ) {
    for (const [pattern, build] of BLOCKS) {
      pattern.lastIndex = at;
      const match = pattern.exec(source.text);
      if (!match) continue;
      at += match[0].length;
      nodes.push(build(source, match));
      break;
    }
  }
  return nodes;
}

function codeBlock(source, match) {
  const copy = element("button", ["Copy"], { hidden: !navigator.clipboard });
  copy.onclick = () => navigator.clipboard.writeText(match[2]);
  return element("pre", [element("code", source.group(match, 2).nodes()), copy]);
}

function table(source, match) {
  const row = (line, tag) =>
    element("tr", line.all(/\| *((?:\\\||[^|])+)/dg).map((cell) => element(tag, inline(cell))));
  const body = source.group(match, 2).all(/(.*\S)/dg).map((line) => row(line, "td"));
  return element("table", [row(source.group(match, 1), "th"), ...body]);
}

function list(tag, source) {
  const [marker, margin] = source.text.match(new RegExp(`( *)${BULLET}`));
  const item = new RegExp(String.raw` *${BULLET}(.*(?:\n+${margin} +\S.*)*)`, "dg");
  const indent = new RegExp(String.raw`(?<=\n) {1,${marker.length}}`, "g");
  const items = source.all(item).map((text) => element("li", markdown(text.without(indent))));
  return element(tag, items, tag === "ol" ? { start: parseInt(marker) } : {});
}

const INLINE =
  /(`+)(.+?)\1|\*\*(\S.*?)\*\*|(?<![\w*])\*([^\s*][^*\n]*)\*|\[([^\]\n]+)\]\((https?:[^\s)]+)\)/dg;

function inline(source) {
  const parts = [];
  let from = 0;
  for (const match of source.text.matchAll(INLINE)) {
    parts.push(source.slice(from, match.index).nodes());
    from = match.index + match[0].length;
    if (match[2]) parts.push(element("code", source.group(match, 2).nodes()));
    else if (match[3]) parts.push(element("strong", inline(source.group(match, 3))));
    else if (match[4]) parts.push(element("em", inline(source.group(match, 4))));
    else {
      const link = { href: match[6], target: "_blank", rel: "noreferrer" };
      parts.push(element("a", inline(source.group(match, 5)), link));
    }
  }
  return [...parts, source.slice(from).nodes()].flat();
}
