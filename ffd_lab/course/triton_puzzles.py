"""The cases of the Triton puzzles. Triton is imported only when an answer is tried."""

from functools import partial
from typing import Any

import numpy as np

from ffd_lab._checks import require
from ffd_lab.course import judging
from ffd_lab.course.heads import real_head
from ffd_lab.course.judging import Case, Cases
from ffd_lab.course.memory import Cache
from ffd_lab.course.puzzles import LARGE, refine_mistakes, scan_mistakes
from ffd_lab.course.solutions import PAGE
from ffd_lab.course.truth import Rng, Sealed, attention, dense_cache, random_head

puzzle = partial(judging.puzzle, track="triton", tolerance=3e-3)
_RAGGED = "The text ends in the middle of a page here."


def _launcher() -> Any:
    require("this puzzle", "triton", "torch", "triton")
    from ffd_lab.course import triton_launch

    return triton_launch


def _score(answer: Any, q: np.ndarray, cache: Cache) -> np.ndarray:
    tokens, dim = cache.k.shape
    arrays = {"q": q, "k": cache.k}, {"scores": (tokens,)}
    return _launcher().launch(answer, None, -(-tokens // PAGE), *arrays, tokens, dim, PAGE)[0]


@puzzle(returns="scores", run=_score, thrift="Each program loads its own page of keys, once.")
def score_kernel(rng: Rng) -> Cases:
    heads = [random_head(rng, 2 * PAGE), random_head(rng, 300), real_head()[:3]]
    for (q, k, _), hint in zip(heads, ["", _RAGGED, _RAGGED], strict=True):
        first = np.resize(k[:PAGE], k.shape)
        overlapping = k.ravel()[np.arange(len(k))[:, None] + np.arange(k.shape[1])]
        mistakes = {
            "Every program loads the first page. Use tl.program_id(0).": first @ q[1],
            "A key begins token × D numbers in. The × D is missing.": overlapping @ q[1],
        }
        cache = Cache({"k": k.astype(np.float16)})
        yield Case((q[1], cache), k @ q[1], hint, mistakes, 2 * k.size)


def _dense(answer: Any, q: np.ndarray, cache: Cache) -> np.ndarray:
    tokens, dim = cache.k.shape
    arrays = {"q": q, "k": cache.k, "v": cache.v}, {"output": (dim,)}
    return _launcher().launch(answer, None, 1, *arrays, tokens, dim, PAGE)[0]


@puzzle(returns="output", run=_dense, thrift="One pass is enough, with the online softmax.")
def dense_kernel(rng: Rng) -> Cases:
    heads = [random_head(rng, 2 * PAGE), random_head(rng, 300), random_head(rng, 300, 1000)]
    for (q, k, v), hint in zip([*heads, real_head()[:3]], ["", _RAGGED, LARGE, ""], strict=True):
        scores = k @ q[1]
        if not hint:  # so that the peak rises
            order = np.argsort(scores)
            k, v, scores = k[order], v[order], scores[order]
        pad = -len(k) % PAGE
        pages = np.pad(scores, (0, pad), constant_values=-np.inf).reshape(-1, PAGE)
        unscaled = np.exp(pages - np.maximum.accumulate(pages.max(axis=1))[:, None]).ravel()
        unmasked = attention(np.pad(scores, (0, pad)), np.pad(v, [(0, pad), (0, 0)]))[0]
        no_rescale = unscaled[: len(k)] @ v / unscaled.sum()
        undivided = np.exp(scores - scores.max()) @ v
        mistakes = {
            "Masked tokens get a score of 0, and so a weight. Set their scores to -inf.": unmasked,
            "It misses the rescale. When the peak rises, shrink both old sums.": no_rescale,
            "The weights do not add up to 1. Divide by their total.": undivided,
        }
        yield Case((q[1], dense_cache(k, v)), attention(scores, v)[0], hint, mistakes, 4 * k.size)


def _scan(answer: Any, q: np.ndarray, cache: Cache, page: int) -> np.ndarray:
    inputs = {"q": q, "codes": cache.codes, "center": cache.center, "step": cache.step}
    run = _launcher()
    return run.launch(answer, run.scan_one_page, 1, inputs, {"out": (PAGE,)}, page, len(q), PAGE)[0]


@puzzle(returns="scores", run=_scan, thrift="Load the page's codes, center and step once each.")
def scan_tile(rng: Rng) -> Cases:
    for head, page in [(Sealed.planted(rng, 700), 1), (Sealed.real(), 9)]:
        mistakes = {words: scores[1, page] for words, scores in scan_mistakes(head).items()}
        mistakes["These are page 0's scores. Add the page to each offset."] = head.scan[1, 0]
        arguments = (head.q[1], head.cache, page)
        yield Case(arguments, head.scan[1, page], "", mistakes, head.scan_bytes)


def _refine(
    answer: Any, q: np.ndarray, cache: Cache, page: int, kept: np.ndarray, scan: np.ndarray
) -> np.ndarray:
    inputs = {"q": q, "residual": cache.residual, "step": cache.step, "kept": kept, "scan": scan}
    run = _launcher()
    numbers = (page, len(q), PAGE)
    (scores,) = run.launch(answer, run.refine_one_page, 1, inputs, {"out": (PAGE,)}, *numbers)
    return np.where(scores <= -1e4, -np.inf, scores)  # which has no weight either


@puzzle(returns="scores", run=_refine, thrift="Give tl.load the mask. tl.where comes too late.")
def refine_tile(rng: Rng) -> Cases:
    for head in (Sealed.planted(rng, 700), Sealed.real()):
        kept = rng.random(PAGE) < 0.2
        scan, refined = head.scan[1, 1], head.refined[1, 1]
        mistakes = {
            words: np.where(kept, scores[1, 1], -np.inf)
            for words, scores in refine_mistakes(head).items()
        }
        skipped = "Skipped tokens still have {}, and so a weight. Give them -inf."
        mistakes[skipped.format("the scan's score")] = np.where(kept, refined, scan)
        mistakes[skipped.format("a refined score")] = refined
        mistakes[skipped.format("a score of 0")] = kept * refined
        budget = head.step_bytes + head.dim * int(kept.sum())
        arguments = (head.q[1], head.cache, 1, kept, scan)
        yield Case(arguments, np.where(kept, refined, -np.inf), "", mistakes, budget)


def _fused(answer: Any, q: np.ndarray, cache: Cache, threshold: float, splits: int) -> tuple:
    inputs = {"q": q} | {x: cache[x] for x in ("codes", "center", "step", "residual", "v")}
    outputs = {"outputs": (splits, len(q)), "lses": (splits,)}
    numbers = (len(cache.codes), threshold, len(q), PAGE)
    return _launcher().launch(answer, None, splits, inputs, outputs, *numbers)


@puzzle(returns="outputs, lses", run=_fused, thrift="Mask the load of values with kept.")
def fused_kernel(rng: Rng) -> Cases:
    planted = Sealed.planted(rng, 900)
    nothing = (
        "Here some pages keep nothing: put the rest under an `if`, as -inf less -inf is NaN. "
        "And a split that keeps nothing stores zeros and -inf."
    )
    for head, delta, splits, hint in [
        (planted, 12, 2, ""),
        (planted, 1, 3, nothing),
        (Sealed.real(), 4, 4, ""),
    ]:
        threshold = float(head.threshold(delta)[1])
        kept = head.scan[1] >= threshold
        page = np.arange(head.pages)[:, None]
        own = [kept & (page % splits == split) for split in range(splits)]
        onwards = _by_split(head, [kept & (page >= x) for x in range(splits)], head.refined)
        outputs, lses = _by_split(head, own, head.refined)
        peaks = [head.refined[1, x].max(initial=-np.inf) for x in own]
        mistakes = {
            "It attends with the scan's scores. Refine them.": _by_split(head, own, head.scan),
            "Its lse lacks the peak. Add that to log(total).": (..., lses - peaks),
            "It takes other splits' pages too. Step by tl.num_programs(0).": onwards,
        }
        arguments = (head.q[1], head.cache, threshold, splits)
        yield Case(arguments, (outputs, lses), hint, mistakes, head.budget(head.pages, kept))


def _by_split(head: Sealed, kept: list[np.ndarray], scores: np.ndarray) -> tuple:
    """outputs [splits, D] and lses [splits] of the query head that these puzzles use."""
    outputs, lses = zip(*(head.attend(tokens, scores) for tokens in kept), strict=True)
    return np.array(outputs)[:, 1], np.array(lses)[:, 1]
