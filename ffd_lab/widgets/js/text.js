// The trace's text, shaded where it was read, with a search.

import { button, clamp, el, setText, whole } from "./dom.js";
import { ANYWAY, FATE_COLOURS, KEPT, SAMPLED, SKIPPED, WRONG } from "./shown.js";

const PASSAGE_TOKENS = 300;
const visible = (token) => token.replaceAll("\n", "↵");
const FROM_RIGHT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/g; // Hebrew, Arabic and their kin
const CHARACTERS = new Intl.Segmenter();
const FATE_ORDER = [WRONG, KEPT, SAMPLED, ANYWAY, SKIPPED]; // a piece shows the first of its tokens'

/** Whether a text may be cut before token t: not within a character, nor before its accents. */
function canCut(tokens, t) {
  if (t <= 0 || t >= tokens.length) return true;
  if (!tokens[t - 1]) return false; // of one character's tokens, only the last has text
  const before = tokens.slice(Math.max(0, t - 8), t).join("");
  const both = before + tokens.slice(t, t + 8).join("");
  return (CHARACTERS.segment(both).containing(before.length)?.index ?? Infinity) >= before.length;
}

/** The piece around token t: the fewest tokens [from, to) that are whole characters. */
function pieceAt(tokens, t) {
  let [from, to] = [t, t + 1];
  while (!canCut(tokens, from)) from--;
  while (!canCut(tokens, to)) to++;
  return [from, to];
}

/** That of most letters. A browser's own guess goes by the first, which may be a foreign word's. */
function directionOf(text) {
  const letters = text.replace(/\P{L}/gu, "");
  return 2 * (letters.match(FROM_RIGHT)?.length ?? 0) > letters.length ? "rtl" : "ltr";
}

/** The words around a span's strongest token, which is marked. `before` and `after` count pieces. */
export function excerpt(view, span, before = 12, after = 12) {
  const { tokens } = view.about;
  if (!tokens) return null;
  const words = (from, to) => visible(tokens.slice(Math.max(0, from), to).join(""));
  const best = pieceAt(tokens, view.shown.strongest(span));
  let [from, to] = best;
  for (let i = 0; i < before && from > 0; i++) from = pieceAt(tokens, from - 1)[0];
  for (let i = 0; i < after && to < view.shown.tokens; i++) to = pieceAt(tokens, to)[1];
  const start = Math.max(from, pieceAt(tokens, span[0])[0]);
  const stop = Math.min(to, pieceAt(tokens, span[1] - 1)[1]);
  return el(
    "span.ffd-words",
    { dir: directionOf(words(best[0] - 20, best[1] + 20)) },
    el("span.ffd-faint", {}, words(from, start)),
    words(start, best[0]),
    el("mark", {}, words(...best)),
    words(best[1], stop),
    el("span.ffd-faint", {}, words(stop, to)),
  );
}

/** The tokens [from, to) of each place where a phrase stands, as `Trace.find` has them. */
function find(tokens, phrase) {
  const words = phrase.split(/\s+/).filter(Boolean);
  if (!words.length) return [];
  const pattern = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")).join("\\s+");
  const places = [];
  let [token, end] = [0, tokens[0].length];
  const holding = (index) => {
    while (end <= index) end += tokens[++token].length;
    return token;
  };
  for (const match of tokens.join("").matchAll(new RegExp(pattern, "giu"))) {
    let first = holding(match.index);
    while (tokens[first - 1] === "") first--;
    places.push([first, holding(match.index + match[0].length - 1) + 1]);
  }
  return places;
}

export function textPanel(view) {
  let [first, last] = [0, 0]; // the tokens of the passage
  let pieces = []; // each with its element and its tokens
  let match = -1;
  let laidOut = null; // the `Shown` that the passage was made for
  let focused = null; // the token that it was scrolled to
  const where = el("span.ffd-faint");
  const count = el("span", { role: "status" });
  const search = el("input", {
    type: "search",
    dir: "auto",
    placeholder: "Search the text",
    "aria-label": "Search the text. Enter goes to the next place.",
    oninput: () => goToMatch(0),
    onkeydown(event) {
      if (event.key !== "Enter" || event.isComposing) return; // that Enter ends a Chinese word
      event.stopPropagation(); // with Shift, a notebook would run the cell
      goToMatch(match + (event.shiftKey ? -1 : 1));
    },
  });
  const passage = el("div.ffd-passage", {
    tabIndex: 0,
    onclick({ target }) {
      const piece = pieces.find(({ span }) => span === target);
      if (piece) view.focusOn(view.shown.strongest(piece.range), target);
    },
  });
  const turnPage = (by) => () => {
    layOut(first + by * PASSAGE_TOKENS);
    passage.scrollTop = 0;
    shade();
  };
  const earlier = button("‹", turnPage(-1), { "aria-label": "Earlier text" });
  const later = button("›", turnPage(1), { "aria-label": "Later text" });

  /** Search the text that this step sees, and count from place number n. */
  function recount(n = Math.max(0, match)) {
    if (!view.about.tokens) return;
    view.matches = find(view.about.tokens.slice(0, view.shown.tokens), search.value);
    const total = view.matches.length;
    match = Math.min(n, total - 1);
    count.textContent = total
      ? `${match + 1} of ${whole(total)}`
      : search.value.trim() && "not found";
    laidOut = null;
  }

  function goToMatch(n) {
    recount((n + view.matches.length) % view.matches.length || 0);
    view.focusOn(view.matches[match]?.[0] ?? view.focus);
  }

  function layOut(from) {
    const { shown } = view;
    const { tokens } = view.about;
    first = clamp(from, 0, Math.max(0, shown.tokens - PASSAGE_TOKENS));
    last = Math.min(shown.tokens, first + PASSAGE_TOKENS);
    const matches = view.matches.filter(([start, stop]) => start < last && stop > first);
    pieces = [];
    for (let t = first; t < last; t = pieces.at(-1).range[1]) {
      const [start, stop] = pieceAt(tokens, t);
      const span = el("span", {}, visible(tokens.slice(start, stop).join("")));
      const range = [start, Math.min(stop, shown.tokens)]; // a step may end within a character
      const isFound = matches.some((one) => one[0] < stop && one[1] > start);
      span.toggleAttribute("data-heavy", shown.weightOf(range) >= 0.01);
      span.toggleAttribute("data-found", isFound);
      pieces.push({ span, range });
    }
    passage.replaceChildren(...pieces.map(({ span }) => span));
    passage.dir = directionOf(passage.textContent);
    where.textContent = `tokens ${whole(first)}–${whole(last - 1)}`;
    [earlier.disabled, later.disabled] = [first === 0, last === shown.tokens];
    laidOut = shown;
  }

  function shade() {
    const { shown } = view;
    const chosen = Math.floor(view.focus / shown.size);
    for (const { span, range } of pieces) {
      const tokens = Array.from({ length: range[1] - range[0] }, (_, i) => range[0] + i);
      const blocks = tokens.map((t) => Math.floor(t / shown.size));
      const fate = FATE_ORDER.find((one) => blocks.some((i) => shown.fates[i] === one));
      let name = `ffd-${FATE_COLOURS[fate]}`;
      if (tokens.some((t) => shown.rival?.keeps(t))) name += " ffd-by-rival";
      if (blocks.includes(chosen)) name += " ffd-chosen";
      if (span.className !== name) span.className = name;
    }
  }

  function write() {
    search.disabled = !view.about.tokens;
    if (!view.about.tokens) {
      setText(passage, "This trace has no text.");
      earlier.disabled = later.disabled = true;
      return;
    }
    if (laidOut !== view.shown || focused !== view.focus) {
      const isHere = view.focus >= first && view.focus < last;
      if (!isHere || laidOut !== view.shown)
        layOut(isHere ? first : view.focus - PASSAGE_TOKENS / 3);
      const { span } = pieces.find(({ range }) => view.focus < range[1]);
      const top = span.offsetTop - passage.scrollTop;
      if (!isHere || top < 0 || top > passage.clientHeight - 16)
        passage.scrollTop += top - passage.clientHeight / 3;
      // A view that is not on the page yet cannot scroll.
      focused = passage.clientHeight ? view.focus : null;
    }
    shade();
  }

  const bar = el("div.ffd-row", {}, search, count, el("span.ffd-grow"), where, earlier, later);
  return { el: el("div.ffd-text", {}, bar, passage), write, recount };
}
