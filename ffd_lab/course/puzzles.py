"""The cases of the NumPy puzzles, from plain to tricky, and then on real attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffd_lab.course import judging
from ffd_lab.course.heads import real_head
from ffd_lab.course.judging import Answer, Case, Cases, as_tuple, call
from ffd_lab.course.memory import Cache, Mistake
from ffd_lab.course.solutions import BLOCK, PAGE
from ffd_lab.course.truth import (
    SHIFTS,
    D,
    G,
    Rng,
    Sealed,
    attention,
    dense_cache,
    random_head,
    unpacked,
    whole_blocks,
)

puzzle = partial(judging.puzzle, track="numpy")
LARGE = "The scores here are near ±1,000, where exp overflows or gives 0. Subtract their maximum."
EMPTY = "This split has no tokens to attend. Its output should be zeros, and its lse -inf."
CONSTANT = "One channel here is constant, so its step is 0. Do not divide by that."
_SCALED = "q is already scaled: do not divide by √D again."
_NO_PEAK = "Its lse lacks the peak. total is a sum of exp(score − peak), so add the peak back."
_NOT_DIVIDED = "The weights do not add up to 1. Divide by their total."


@puzzle(returns="output", thrift="Load k and v once each, and keep them in variables.")
def dense_step(rng: Rng) -> Cases:
    def case(q: np.ndarray, k: np.ndarray, v: np.ndarray, hint: str = "") -> Case:
        scores = k @ q
        mistakes = {
            _NOT_DIVIDED: np.exp(scores - scores.max()) @ v,
            "The weights are exp(score) over the sum of those.": np.exp(scores.clip(max=99)) @ v,
            _SCALED: attention(scores / len(q) ** 0.5, v)[0],
            "These are scores times values. Put the scores through a softmax.": scores @ v,
            "That is an average of the keys. Average the values.": attention(scores, k)[0],
        }
        expected = attention(scores, v)[0]
        return Case((q, dense_cache(k, v)), expected, hint, {} if hint else mistakes, 4 * k.size)

    for offset in (0, 1000, -1000):
        q, k, v = random_head(rng, 40, offset)
        yield case(q[0], k, v, LARGE if offset else "")
    yield case(999 * q[0], k, v, "The scores here lie far apart. Subtract the highest.")
    q, k, v, _ = real_head()
    yield case(q[1], k, v)


def _leaving_the_state(answer: Answer, state: tuple, *page: np.ndarray) -> Any:
    before = state[2].copy()
    found = call(answer, state, *page)
    if not np.array_equal(state[2], before):
        raise Mistake(
            "It changes the old state's array in place, which goes wrong once heads share a first "
            "state. Write weighted = weighted * ..., and not weighted *= ..."
        )
    return found


def _state(scores: np.ndarray, values: np.ndarray) -> tuple:
    peak = float(scores.max(initial=-np.inf))
    return peak, float(np.exp(scores - peak).sum()), np.exp(scores - peak) @ values


@puzzle(returns="peak, total, weighted", run=_leaving_the_state)
def online_softmax(rng: Rng) -> Cases:
    first = "This is the first state, so the old sums count for exp(-inf), which is 0."
    rescale = "When the peak rises, multiply {} by exp(old peak − new peak)."
    for earlier, before, now, hint in [
        (5, 0, 3, ""),
        (5, 3, 0, "The new scores are lower here. Keep the highest so far as the peak."),
        (0, 0, 0, first),
        (5, 1000, 1003, LARGE),
    ]:
        scores = rng.normal(size=earlier + 4) + np.repeat([before, now], [earlier, 4])
        values = rng.normal(size=(len(scores), D))
        old = _state(scores[:earlier], values[:earlier])
        peak, total, weighted = _state(scores, values)
        weights = np.exp(scores[earlier:] - peak)
        new_total, new_weighted = weights.sum(), weights @ values[earlier:]
        stale = (old[1] + new_total, old[2] + new_weighted)
        upside_down = old[1] * np.exp(peak - old[0]) + new_total
        mistakes = {
            "It misses the rescale. " + rescale.format("both old sums"): (peak, *stale),
            "total is not rescaled. " + rescale.format("it too"): (peak, stale[0], weighted),
            "weighted is not rescaled. " + rescale.format("it too"): (peak, total, stale[1]),
            "The rescale is upside down. " + rescale.format("the sums"): (peak, upside_down, ...),
            "It forgets the earlier tokens. Add to the old sums.": (peak, new_total, ...),
        }
        arguments = (old, scores[earlier:], values[earlier:])
        yield Case(arguments, (peak, total, weighted), hint, {} if hint else mistakes)


def _splits(rng: Rng, offset: Any) -> Iterator[tuple]:
    """q, k, v, start, stop and a hint."""
    for start, stop in [(0, PAGE), (0, 300), (130, 200), (300, 300)]:
        yield *random_head(rng, 300), start, stop, EMPTY if start == stop else ""
    yield *random_head(rng, 300, offset), 0, 300, LARGE
    yield *real_head()[:3], 1000, 3000, ""


def _split_case(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, start: int, stop: int, hint: str
) -> Case:
    """For q [D] or [G, D]."""

    def over(first: int, last: int) -> tuple:
        return attention(q @ k[first:last].T, v[first:last])

    output, lse = over(start, stop)
    mistakes: dict[str, Any] = {}
    if not hint:
        scores = q @ k[start:stop].T
        peak = scores.max(axis=-1)
        whole = start + (stop - start) // PAGE * PAGE
        mistakes = {
            _NO_PEAK: (..., lse - peak),
            _NOT_DIVIDED: (output * np.exp(lse - peak)[..., None], ...),
            "Its last page runs past stop. End that page at stop.": over(start, whole + PAGE),
            "It drops the last page, which is not a full one.": over(start, whole),
            "It attends only the last page. Carry the state on.": over(whole, stop),
            "It begins at token 0, and not at start.": over(0, stop),
        }
    if q.ndim == 2 and not hint:
        across = np.exp(scores - np.logaddexp.reduce(scores, axis=0)) @ v[start:stop]
        one_total = output * np.exp(lse - np.logaddexp.reduce(lse))[:, None]
        mistakes |= {
            "Its softmax runs across the heads. It belongs along the tokens.": (across, ...),
            "Every head gets the same output. Give each its own state.": (output[[0] * G], ...),
            "The heads share one total. Each has its own softmax.": (one_total, ...),
        }
    arguments = (q, dense_cache(k, v), start, stop)
    token_bytes = 2 * k.shape[1]
    budget = 2 * (stop - start) * token_bytes
    return Case(arguments, (output, lse), hint, mistakes, budget, PAGE * token_bytes)


@puzzle(returns="output, lse", thrift="Load only the split's own tokens, and each of them once.")
def attend_split(rng: Rng) -> Cases:
    for q, *others in _splits(rng, 1000):
        yield _split_case(q[1], *others)


@puzzle(returns="output")
def merge_splits(rng: Rng) -> Cases:
    empty = "One split here is empty, with an lse of -inf. It should count for nothing."
    for edges, offset, hint in [((5, 30), 0, ""), ((20, 20), 0, empty), ((5, 30), 1000, LARGE)]:
        q, k, v = random_head(rng, 40, offset)
        pieces = zip(np.split(k @ q[0], edges), np.split(v, edges), strict=True)
        outputs, lses = map(np.array, zip(*(attention(*x) for x in pieces), strict=True))
        summed = outputs.sum(axis=0)
        by_lse = lses @ outputs / lses.sum()
        mistakes = {
            "The splits count equally. Weight each by exp(lse).": outputs.mean(axis=0),
            "That is the outputs' sum. Weight each by its share of exp(lse).": summed,
            "An lse is a logarithm. Weight each split by exp(lse).": by_lse,
            _NOT_DIVIDED: np.exp(lses - lses.max()) @ outputs,
        }
        yield Case((outputs, lses), attention(k @ q[0], v)[0], hint, {} if hint else mistakes)


@puzzle(returns="outputs, lses", thrift="Load each page once, and use it for all G heads.")
def grouped_split(rng: Rng) -> Cases:
    for q, k, v, start, stop, hint in _splits(rng, [1000, 0, -1000]):
        own = " Each head needs its own." if hint == LARGE else ""
        yield _split_case(q, k, v, start, stop, hint + own)


def _levels(answer: Answer, k: np.ndarray) -> tuple:
    """Any code will do for a constant channel."""
    codes, center, step = map(np.asarray, as_tuple(call(answer, k), "codes, center, step"))
    if codes.shape != k.shape or center.shape != k.shape[1:] or step.shape != k.shape[1:]:
        raise Mistake(
            f"It should give shapes {list(k.shape)}, [{D}] and [{D}], not {list(codes.shape)}, "
            f"{list(center.shape)} and {list(step.shape)}. A channel is a column: reduce axis 0."
        )
    if np.isfinite(codes).all() and not np.isin(codes, range(4)).all():
        raise Mistake(
            f"Codes must be 0, 1, 2 or 3, and yours run from {codes.min():g} to {codes.max():g}. "
            "Add the 1.5, round, and clip before you cast."
        )
    return codes * (step > 1e-4), center, step


@puzzle(returns="codes, center, step", run=_levels)
def quantize_page(rng: Rng) -> Cases:
    for hint in ("", "", CONSTANT):
        k = rng.normal(size=(PAGE, D)) + 3 * rng.normal(size=D)
        if hint:
            k[:, 2] = 0.75
        low, spread = k.min(axis=0), np.ptp(k, axis=0)
        center, step = low + spread / 2, spread / 4
        quarters = (k - low) / np.where(step > 0, step, 1)
        cut_off = np.floor(quarters - 0.5).clip(0, 3)
        mistakes = {
            "The center is halfway between the extremes, not the mean.": (..., k.mean(axis=0), ...),
            "The step is a quarter of the range, not a third.": (..., ..., spread / 3),
            "It rounds down. Take the nearest level.": (cut_off, ..., ...),
        }
        yield Case((k,), (np.floor(quarters).clip(0, 3), center, step), hint, mistakes)


def _as_bytes(answer: Answer, codes: np.ndarray) -> np.ndarray:
    packed = np.asarray(call(answer, codes))
    if packed.dtype != np.uint8:
        raise Mistake(f"It gives {packed.dtype}, and a byte is a uint8. Use .astype(np.uint8).")
    return packed


@puzzle(run=_as_bytes)
def pack_codes(rng: Rng) -> Cases:
    brackets = "Mind that Python reads a + b << 2 as (a + b) << 2."
    for codes in (np.array([[1, 2, 3, 0, 0, 0, 1, 3]]), rng.integers(4, size=(PAGE, D))):
        fours = codes.reshape(len(codes), -1, 4)
        apart = codes.reshape(len(codes), 4, -1).mT @ [1, 4, 16, 64]
        overlap = np.bitwise_or.reduce(fours << np.arange(4), axis=-1)
        mistakes = {
            "The order of bits is reversed. The first code is lowest.": fours @ [64, 16, 4, 1],
            "The codes overlap. Each has two bits, so shift by 0, 2, 4, 6.": overlap,
            "A byte holds four neighbouring channels. Yours are D / 4 apart.": apart,
        }
        yield Case((codes.astype(np.uint8),), fours @ [1, 4, 16, 64], brackets, mistakes)


class _Arrays(NamedTuple):
    """Those of a cache. Any that is left out matches all."""

    center: Any = ...
    step: Any = ...
    codes: Any = ...
    residual: Any = ...
    v: Any = ...
    tail_k: Any = ...
    tail_v: Any = ...


def _stored(answer: Answer, k: np.ndarray, v: np.ndarray) -> _Arrays:
    arrays = call(answer, k, v)
    if isinstance(arrays, dict) and any(x is Ellipsis for x in arrays.values()):
        raise judging.Unfinished
    cache = Cache(arrays)
    stored = [*(cache[name] for name in _Arrays._fields[:5]), cache.tail.k, cache.tail.v]
    for array, dtype in zip(stored, ("f2", "f2", "u1", "i1", "f2", "f2", "f2"), strict=True):
        if array.dtype != dtype:
            raise Mistake(f"Its {array.name} is {array.dtype}. Store it as {np.dtype(dtype)}.")
    if cache.codes.shape[-1:] != (D // 4,):
        raise Mistake(f"Its codes have the shape {list(cache.codes.shape)}. Are they packed?")
    found = _Arrays(*(array[...] for array in stored))
    if np.ptp(k[:, 2]) == 0:  # any code and residual will do for a constant channel
        found.codes[..., 0] &= 0b11001111
        found.residual[..., 2] = 0
    return found


@puzzle(returns=", ".join(_Arrays._fields), run=_stored)
def build_cache(rng: Rng) -> Cases:
    no_tail = "The text fills its pages here, so the tail has the shape [0, D]."
    for tail, hint in [(44, ""), (0, no_tail), (9, CONSTANT)]:
        # The keys are made from the answer, so that none lies near a tie in rounding.
        center, step = rng.integers(1, 9, (2, 2, 1, D)) / 4
        codes = rng.integers(4, size=(2, PAGE, D))
        residual = rng.integers(-120, 121, codes.shape) + rng.uniform(-0.3, 0.3, codes.shape)
        codes[:, 0], residual[:, 0] = 0, -127  # each channel's lowest key
        codes[:, 1], residual[:, 1] = 3, 127  # and its highest
        if hint == CONSTANT:
            center[..., 2] = step[..., 2] = codes[..., 2] = residual[..., 2] = 0
        pages = center + step * (codes - 1.5 + residual / 254)
        tail_k = pages[0, :tail]
        k = np.vstack([*pages, tail_k])
        v = rng.normal(size=k.shape)
        whole = np.rint(residual)
        wrapped = (whole - 1.5 * 254 + 128) % 256 - 128  # as a cast to int8 leaves it
        residuals = {
            "The residual has the wrong sign. It is the key less its level.": -whole,
            "The residuals are cut off. Round them before you cast.": np.trunc(residual),
            "The residuals are all 0. Their unit is step / 254.": 0 * whole,
            "A level has a 1.5 in it: center + step × (code − 1.5).": wrapped,
        }
        mistakes = {words: _Arrays(residual=x) for words, x in residuals.items()}
        packed = codes.reshape(2, PAGE, -1, 4) @ [1, 4, 16, 64]
        values = v[: 2 * PAGE].reshape(codes.shape)
        expected = _Arrays(center[:, 0], step[:, 0], packed, whole, values, tail_k, v[2 * PAGE :])
        yield Case((k, v), expected, hint, mistakes)


@puzzle(returns="folded, offset")
def fold_query(rng: Rng) -> Cases:
    for _ in range(2):
        q, center, step = rng.normal(size=(G, D)), rng.normal(size=D), rng.uniform(0.5, 2, D)
        mistakes = {
            "It divides by the step. A key is step × code, so multiply.": (q / step, ...),
            "Its offset lacks the 1.5: code 0 stands for center − 1.5 step.": (..., q @ center),
            "Its offset lacks the center.": (..., -1.5 * q @ step),
            "The 1.5 has the wrong sign in its offset.": (..., q @ (center + 1.5 * step)),
        }
        yield Case((q, center, step), (q * step, q @ center - 1.5 * q @ step), "", mistakes)


def scan_mistakes(head: Sealed) -> dict[str, np.ndarray]:
    packed = head.arrays["codes"]
    backwards = head.scan_of(unpacked(packed, SHIFTS[::-1]))
    apart = head.scan_of(np.concatenate([packed >> shift & 3 for shift in SHIFTS], axis=-1))
    unmasked = head.scan_of((packed[..., None] >> SHIFTS).reshape(head.v.shape))
    no_offset = head.scores_of(head.step * unpacked(packed))
    return {
        "It unpacks in the wrong order of bits. The first code is lowest.": backwards,
        "A byte's codes are neighbours. Yours end up D / 4 apart.": apart,
        "After the shift, the higher codes are still there. Mask them with & 3.": unmasked,
        "The offset is missing. Add it to each of a head's scores.": no_offset,
    }


@puzzle(
    returns="scores", thrift="A scan loads the page's codes, center and step once, and no more."
)
def scan_page(rng: Rng) -> Cases:
    for head, page in [(Sealed.planted(rng, 700), 1), (Sealed.real(), 9)]:
        mistakes = {words: scores[:, page] for words, scores in scan_mistakes(head).items()}
        yield Case((head.q, head.cache, page), head.scan[:, page], "", mistakes, head.scan_bytes)


@puzzle(returns="threshold", thrift="Scan only the first and the last page, once each.")
def find_threshold(rng: Rng) -> Cases:
    for head, delta in [(Sealed.planted(rng, 700), 3.0), (Sealed.real(), 5.0)]:
        best = head.scan.max(axis=2) - delta  # [G, pages]
        expected = head.threshold(delta)
        mistakes = {
            "It looks at the first page only. Take the better of both ends.": best[:, 0],
            "It looks at the last page only. Take the better of both ends.": best[:, -1],
            "That is the true maximum, which needs a whole scan. Use the ends.": best.max(axis=1),
            "The threshold lies δ below the best score, not above.": expected + 2 * delta,
            "It has not subtracted δ.": expected + delta,
            "It has one threshold for the group. Each head needs its own.": expected.max(),
        }
        yield Case((head.q, head.cache, delta), expected, "", mistakes, 2 * head.scan_bytes)


def _as_mask(answer: Answer, *arguments: Any) -> np.ndarray:
    kept = np.asarray(call(answer, *arguments))
    if kept.dtype != bool:
        raise Mistake(f"It gives {kept.dtype}. A load needs a mask of True and False.")
    return kept


@puzzle(run=_as_mask)
def select_blocks(rng: Rng) -> Cases:
    tie = "A score here is exactly at its threshold, and that is enough to be kept."
    for lift, hint in [(1, ""), (0, tie), (-1, "Nothing here reaches its threshold.")]:
        threshold = np.array([5.0, 9, 1])
        scores = threshold[:, None] - rng.uniform(2, 4, (G, PAGE))
        scores[[0, 1, 2], [3, 40, 127]] = threshold + lift
        reach = scores >= threshold[:, None]
        wanted = reach.any(axis=0)
        blocks = whole_blocks(wanted)[::BLOCK]
        tiled = np.tile(blocks, BLOCK)
        by_highest = whole_blocks((scores >= threshold.max()).any(axis=0))
        mistakes = {
            "It keeps single tokens. Keep the whole block of 16 around each.": wanted,
            "It gives one value for each block. Repeat each for its 16 tokens.": blocks,
            "Each block's value belongs to 16 neighbours: repeat, not tile.": tiled,
            "It keeps nothing. One token that one head wants is enough.": np.zeros(PAGE, bool),
            "It has one threshold for the group. Compare each head with its own.": by_highest,
            "It keeps everything. Compare each head with its own threshold.": np.ones(PAGE, bool),
        }
        yield Case((scores, threshold), whole_blocks(wanted), hint, {} if hint else mistakes)


def refine_mistakes(head: Sealed) -> dict[str, np.ndarray]:
    gain = head.refined - head.scan
    no_step = head.scan + head.scores_of(head.arrays["residual"] / 254)
    return {
        "These are still the scan's scores. Add what the residuals say.": head.scan,
        "That is only the correction. Add it to the scan's scores.": gain,
        "A residual counts in units of step / 254. The 254 is missing.": head.scan + 254 * gain,
        "A residual counts in units of step / 254. The step is missing.": no_step,
    }


@puzzle(returns="scores", thrift="Put the mask inside the load: cache.residual[page, kept].")
def refine_scores(rng: Rng) -> Cases:
    planted = Sealed.planted(rng, 700)
    nothing = "No token is kept here, so the result has the shape [G, 0]."
    for head, share, hint in [(planted, 0.3, ""), (planted, 0, nothing), (Sealed.real(), 0.2, "")]:
        kept = rng.random(PAGE) < share
        mistakes = {words: scores[:, 1, kept] for words, scores in refine_mistakes(head).items()}
        arguments = (head.q, head.cache, 1, kept, head.scan[:, 1])
        budget = head.step_bytes + head.dim * int(kept.sum())
        yield Case(arguments, head.refined[:, 1, kept], hint, mistakes, budget)


_ONLY_KEPT = "Scan each page once, and load residuals and values only for the kept tokens."


@puzzle(returns="outputs, lses", thrift=_ONLY_KEPT)
def fused_split(rng: Rng) -> Cases:
    planted = Sealed.planted(rng, 900)
    for head, delta, split, splits, hint in [
        (planted, 5, 0, 1, ""),
        (planted, 5, 1, 3, ""),
        (planted, -99, 0, 2, EMPTY),
        (planted, 5, 8, 9, EMPTY),
        (Sealed.real(), 5, 1, 2, ""),
    ]:
        threshold = head.threshold(delta)
        everywhere = head.kept(threshold)
        page = np.arange(head.pages)[:, None]
        own = page % splits == split
        kept = everywhere & own
        last = page == (page * kept).max()
        wrong_tokens = {
            "It takes other splits' pages too. Step by splits.": everywhere & (page >= split),
            "It takes every page. Begin at split, and step by splits.": everywhere,
            "It attends only its last page. Carry the states on.": kept & last,
            "It attends whole pages. Attend only the kept blocks.": kept | kept.any(1)[:, None],
            "It attends every token. Attend only the kept blocks.": kept | own,
        }
        mistakes = {}
        if not hint:
            rough = head.attend(kept, head.scan)
            mistakes = {"It attends with the scan's scores. Refine them first.": rough}
            mistakes |= {words: head.attend(tokens) for words, tokens in wrong_tokens.items()}
        arguments = (head.q, head.cache, threshold, split, splits)
        budget = head.budget(int(own.sum()), kept)
        yield Case(arguments, head.attend(kept), hint, mistakes, budget, 2 * PAGE * head.dim)


@puzzle(
    returns="outputs",
    thrift="Find the threshold once, load the tail once, and take its length with no load.",
)
def ffd_step(rng: Rng) -> Cases:
    no_tail = "The text fills its pages here, so the tail is empty."
    for head, delta, hint in [
        (Sealed.planted(rng, 1000), 5.0, ""),
        (Sealed.planted(rng, 5 * PAGE), 2.0, no_tail),
        (Sealed.real(), 5.0, ""),
    ]:
        kept = head.kept(head.threshold(delta))
        even = np.arange(head.pages)[:, None] % 2 == 0
        splits = [head.attend(kept & pages)[0] for pages in (even, ~even)]
        tail = attention(head.q @ head.tail_k.T, head.tail_v)[0]
        above_delta = head.with_tail(head.kept(np.full(G, delta)))
        mistakes = {
            "It leaves out the tail. Merge that as one more split.": head.attend(kept)[0],
            "It runs only split 0. Run both.": head.with_tail(kept & even),
            "The parts count equally. Merge them by their lses.": np.mean([*splits, tail], axis=0),
            "It uses δ itself as the threshold. Call find_threshold.": above_delta,
        }
        budget = head.budget(head.pages, kept) + 2 * head.scan_bytes + 4 * head.tail_k.size
        yield Case((head.q, head.cache, delta), head.with_tail(kept), hint, mistakes, budget)


@puzzle(returns="scores, values", thrift="Draw first, and load only the tokens that were drawn.")
def sample_page(rng: Rng) -> Cases:
    planted = Sealed.planted(rng, 700)
    nothing = "No token is drawn here, so the shapes are [G, 0] and [0, D]."
    for head, page, delta, hint in [
        (planted, 1, 6, ""),
        (planted, 2, -99, nothing),
        (Sealed.real(), 9, 5, ""),
    ]:
        threshold = head.threshold(delta)
        u = rng.random(PAGE)
        gap = (head.scan[:, page] - threshold[:, None]).max(axis=0)
        log_p = np.minimum(gap, 0)
        read = np.log(u) < log_p
        scores = head.refined[:, page, read]
        sampled = log_p[read]
        wrong_scores = {
            "A sampled token stands for 1 / p tokens. Subtract log p from its scores.": scores,
            "The weight is upside down. Subtract log p, to count 1 / p times.": scores + sampled,
            "p is at most 1, so a token above the threshold counts once.": scores - gap[read],
            "To multiply a weight by 1 / p, add log(1 / p) to its score.": scores / np.exp(sampled),
            "These are rough scores. Refine them.": head.scan[:, page, read] - sampled,
        }
        wrong_tokens = {
            "That is a hard cut. Read a token if u < p.": gap >= 0,
            "It reads the tokens that were not drawn. Read one if u < p.": ~read,
        }
        mistakes: dict[str, Any] = {words: (x, ...) for words, x in wrong_scores.items()}
        mistakes |= {words: (..., head.v[page, x]) for words, x in wrong_tokens.items()}
        arguments = (head.q, head.cache, page, threshold, u)
        expected = (scores - sampled, head.v[page, read])
        yield Case(arguments, expected, hint, mistakes, head.budget(1, read))


def _as_integers(answer: Answer, *arguments: Any) -> np.ndarray:
    places = np.asarray(call(answer, *arguments))
    if places.dtype.kind == "f":
        raise Mistake("It gives floats, and places must be integers to index the text with.")
    return places


@puzzle(
    returns="places",
    run=_as_integers,
    thrift="It needs residuals of kept tokens only, and no values at all.",
    tolerance=0,
)
def find_password(rng: Rng) -> Cases:
    q, k, v = random_head(rng, 4 * PAGE)
    for token, lifts in [(0, [19, 19, 19]), (9, [17, 0, 0]), (PAGE, [0, 17, 0]), (300, [0, 0, 17])]:
        k[token] += np.linalg.pinv(q) @ lifts
    for head in (Sealed.planted(rng, 900), Sealed(q, k, v), *map(Sealed.real, (0, 2))):
        kept = head.kept(head.threshold(5))
        places = np.flatnonzero(kept)
        refined = head.refined[:, kept]
        best = refined[:, 1:].argmax(axis=1) + 1  # token 0 is kept in every case
        scans_best = head.scan[:, kept][:, 1:].argmax(axis=1) + 1
        mistakes = {
            "It finds the sink. Leave token 0 out.": places[refined.argmax(axis=1)],
            "These are places within a page. Add page × 128.": places[best] % PAGE,
            "These are places among the kept tokens. Give places in the text.": best,
            "These are one too low. Token 0 is left out, but still counts.": places[best] - 1,
            "These are the scan's best. Refine the scores first.": places[scans_best],
        }
        budget = head.budget(head.pages, kept, each=1) + 2 * head.scan_bytes
        hint = "Only token 0 of the whole text is left out."
        yield Case((head.q, head.cache, 5.0), places[best], hint, mistakes, budget)
