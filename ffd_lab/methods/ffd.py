"""FFD as one rule among others. It gives what the reference gives, for many δ at once."""

import math
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ffd_lab import reference
from ffd_lab._checks import check_number
from ffd_lab.config import Config, check_config, settings_of
from ffd_lab.methods.base import Method, Parts, Scan
from ffd_lab.methods.blocks import block_max, ends, union
from ffd_lab.methods.head import Head
from ffd_lab.methods.stored import STORES, Paged, Store
from ffd_lab.reference import reads
from ffd_lab.reference.reads import FLOAT_BITS, Bits, Reads, count_reads, stored_bytes
from ffd_lab.reference.selection import channel_count

_POSITION_BYTES = 4
_WEIGHT_BYTES = 2
_PAGES_SCANNED_FOR = {"scan": 2, "sampled": 4}  # by these kinds of pseudo-max


class Notes(NamedTuple):
    """What FFD's scan tells its other parts."""

    scan: np.ndarray | None  # the sealed tokens' scores [G, S]; None if the scan is an earlier one
    always: np.ndarray  # bool [blocks]: the ends of the text, and the tail
    length: int  # of the text that was scanned
    original: Scan | None = None  # as FFD made it, since a subclass may change it


class FFD(Method):
    """The method in parts. Subclass it as a dataclass, and replace any of the four.

    They are `quantize`, `scan_bits`, `threshold` and `choose`. All else is done and counted as
    `config` says, where a setting that has the name of one of its fields, such as `delta` or
    `block_size`, takes that field's place.

    By default `config` is `centered`. Without `scan_bits` a quantizer is charged for `bits`, and
    may have no more levels than those hold. The pages that the config's pseudo-max refines are
    charged whether or not you use it. This rule rounds each token to 4 bits:

        @dataclass
        class ByToken(FFD):
            delta: float = 5.0

            def quantize(self, k):
                low = k.min(axis=2, keepdims=True)
                step = np.ptp(k, axis=2, keepdims=True) / 15
                return low + step * np.rint((k - low) / step)

            def scan_bits(self, head_dim):
                return 4 + 2 * 16 / head_dim  # a code, and each token's low and step
    """

    config: Config = Config.centered()
    gqa = "a block that reaches the threshold of any head is kept for all"

    _selection_settings = ("pseudo_max",)
    _store_settings = ("value_bits",)
    _rest_settings = ("compensate", "sample")

    def quantize(self, k: np.ndarray) -> np.ndarray:
        """The keys as the scan sees them: [pages, page_size, D] -> the same shape."""
        config = _with_whole_bits(self._config)
        return reference.coarse_keys(reference.seal(k, config), config)

    def scan_bits(self, head_dim: int) -> float:
        """What the scan reads for each number of a key: its code, and its share of any scales.

        Under `fast`, your own quantizer pays this for the channels that are scanned. Each page's
        center and step are charged besides, since the other channels and the kept keys need them.
        """
        if self._scans_beside_whole_keys:
            return self._config.bits
        return Bits.of(_changed(self._config, ("compensate", False)), head_dim).scan

    def threshold(self, head: Head, scan: Scan) -> np.ndarray:
        """The score that a block must reach, for each query head: [G]."""
        if scan.pseudo_max is None:
            raise ValueError(f"{self.name}.scan must give a pseudo_max, which δ counts down from")
        return np.subtract(scan.pseudo_max, self._config.delta)

    def choose(self, head: Head, scan: Scan) -> np.ndarray:
        """The blocks that each query head wants, bool [G, blocks], or the whole group, [blocks].

        The ends of the text and the tail are added to them.
        """
        threshold = np.asarray(self.threshold(head, scan)).reshape(-1, 1)
        if len(threshold) not in (1, len(head.q)) or np.isnan(threshold).any():
            raise ValueError(f"{self.name}.threshold must give a number for each query head: [G]")
        return scan.scores >= threshold

    def reuse(self, head: Head, scan: Scan) -> Scan:
        """An earlier scan of this text, for `scan` to return in place of a new one.

        The same blocks are then chosen again, with all tokens that were not yet sealed. The step
        pays for their positions, for any weights of a sample, and for their keys in full. It has
        no scores for the skipped tokens, so does without compensation. If FFD's scan has run at
        this step too, that is still paid.

        With `stateful = True`, this scans at every fourth step:

            def scan(self, head):
                place = head.layer, head.index
                if place in head.state and len(head.k) % 4:
                    return self.reuse(head, head.state[place])
                head.state[place] = super().scan(head)
                return head.state[place]
        """
        always = self._ends_of_text(head, scan.block_size)
        earlier = getattr(scan.notes, "original", None) and scan.notes.scan
        if earlier is None or np.shape(scan.scores)[-1] > len(always):
            raise ValueError("reuse takes what FFD.scan gave at this step or at an earlier one")
        always[earlier.shape[1] // scan.block_size :] = True
        room = ((0, 0), (0, len(always) - scan.scores.shape[1]))
        scores = np.pad(scan.scores, room, constant_values=-np.inf)
        notes = Notes(None, always, scan.notes.length)
        nbytes = head._scanned.get(self.name, 0)
        return Scan(scores, nbytes, scan.block_size, scan.pseudo_max, notes)

    def scan(self, head: Head) -> Scan:
        """Its bytes are all that a step reads whatever it keeps, so include the tail's.

        If you change it, further bytes are added, and FFD's scores for fewer bytes are refused.
        With other scores and other bytes, kept keys pay for their codes and their pages' scales
        too.
        """
        size = self._config.block_size
        scores, judged_by = self._scan_pages(head)
        tail = head.q @ head.k[scores.shape[1] :].T
        by_block = block_max(np.hstack([judged_by, tail]), size)
        pseudo_max = self._pseudo_max(head, scores, tail)
        found = Scan(by_block, self._own_scan_bytes(head), size, pseudo_max)
        head._scanned[self.name] = found.nbytes
        notes = Notes(scores, self._ends_of_text(head, size), len(head.k), found)
        return found._replace(notes=notes)

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        chosen = np.asarray(self.choose(head, scan))
        if chosen.dtype != bool or chosen.shape not in (scan.scores.shape, scan.scores.shape[1:]):
            raise ValueError(
                f"{self.name}.choose must return bool [G, blocks] = {list(scan.scores.shape)} or "
                f"[blocks], got {chosen.dtype} {list(chosen.shape)}"
            )
        kept = union(chosen) | self._always_kept(head, scan)
        if kept.any():
            return kept
        margin = (scan.scores - np.reshape(self.threshold(head, scan), (-1, 1))).max(axis=0)
        return margin == margin.max()  # softmax needs one token

    def select_by_head(self, head: Head, scan: Scan) -> np.ndarray | None:
        if self.stateful:  # asking it to choose again might change what it remembers
            return None
        return self.choose(head, scan) | self._always_kept(head, scan)

    def keys_read(self, head: Head, scan: Scan) -> bool | np.ndarray:
        return not self._ran_own_scan(head, scan) and super().keys_read(head, scan)

    def stored_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        if not (self._ran_own_scan(head, scan) or _is_reused(scan)):
            return math.nan  # a scan of another kind may have an index
        tokens, dim = head.k.shape
        size = stored_bytes(tokens, dim, self._config, self._bits(dim))
        if extra := self._extra_scan_bits(dim):  # the channels that are not scanned take it too
            unscanned = 1 - self._scanned_share(dim)
            size += self._paged_store.sealed(head) * extra * unscanned * dim / 8
        return size

    # Its config

    @property
    def _own_config(self) -> Config:
        known = settings_of(self.config)
        if not isinstance(self.settings().get("sample"), bool):  # such as the size of its own
            del known["sample"]
        config = _changed(self.config, *((k, x) for k, x in self.settings().items() if k in known))
        # An `attend` of one's own is not given the weights of a sample.
        return _changed(config, ("sample", False)) if self._overrides_hook("attend") else config

    @property
    def _config(self) -> Config:
        """With the parts that `combine` has replaced."""
        config = self._own_config
        select, kv_bits, rest = self._replaced_parts
        if select:
            config = _changed(config, ("pseudo_max", "sampled"))  # which refines no page
        if kv_bits:
            config = _changed(config, ("value_bits", kv_bits))
        if kv_bits == 8 and config.residual == "none":
            config = _changed(config, ("residual", "int8"))
        if rest:
            config = _changed(config, ("compensate", rest == "mean"), ("sample", rest == "sample"))
        return config

    def _own_parts(self) -> Parts:
        config = self._own_config
        is_usual = not any(map(self._overrides_hook, ("select", "choose", "threshold")))
        select = "top-delta" if is_usual and config.pseudo_max == "sampled" else None
        rest = "sample" if config.sample else "mean" if config.compensate else "drop"
        return Parts(select, config.value_bits, rest)

    def _check_definition(self) -> None:
        check_config(self.config)
        hooks = ("quantize", "scan_bits", "threshold", "choose")
        unused = [hook for hook in hooks if not self._overrides_hook(hook)]
        for name, member in vars(type(self)).items():
            if callable(member) and not hasattr(FFD, name):
                for hook in get_close_matches(name, unused, 1, 0.85):
                    where = f"{type(self).__name__}.{name}"
                    raise ValueError(f"FFD never calls {where}: is it meant as {hook}?")

    def _overrides_hook(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(FFD, hook)

    # Scan

    @property
    def _paged_store(self) -> Paged:
        if not self._overrides_hook("quantize"):  # then all rules that store alike share the work
            return Paged(_with_whole_bits(self._config))
        return Paged(self._config, self._checked_quantize)

    def _checked_quantize(self, k: np.ndarray) -> np.ndarray:
        coarse = np.asarray(self.quantize(k), np.float64)
        if coarse.shape != k.shape or not np.isfinite(coarse).all():
            raise ValueError(f"{self.name}.quantize must return finite keys {list(k.shape)}")
        if not self._overrides_hook("scan_bits"):
            bits = self._config.bits
            levels = 1 + np.count_nonzero(np.diff(np.sort(coarse, 1), axis=1), axis=1).max()
            if levels > 2**bits:
                raise ValueError(
                    f"{self.name}.quantize gives a channel of a page {levels} levels, which {bits} "
                    "bits cannot hold: give the rule a setting `bits`, or say in scan_bits what "
                    "the scan reads"
                )
        return coarse

    def _scan_pages(self, head: Head) -> tuple[np.ndarray, np.ndarray]:
        """The scan's scores of the sealed tokens, and those by which they are judged: [G, S]."""
        scores = self._paged_store.scan(head)
        return scores, scores

    def _pseudo_max(self, head: Head, scan: np.ndarray, tail: np.ndarray) -> np.ndarray:
        config = self._config
        sealed = scan.shape[1]
        if not sealed:
            return tail.max(axis=-1)
        # Only the tokens that the reference looks at are refined.
        reach = {"true": sealed, "sampled": 0}.get(config.pseudo_max, config.page_size)
        first = min(sealed, max(reach, config.sink_tokens))
        refined = self._kept_store.scores(head, np.r_[:first, max(first, sealed - reach) : sealed])
        return reference.pseudo_max(reference.Scores(scan, refined, tail), config)

    def _ran_own_scan(self, head: Head, scan: Scan) -> bool:
        """Whether the step has run FFD's scan: a subclass left either its bytes or its scores."""
        original = getattr(scan.notes, "original", None)
        if original is None:
            return not _is_reused(scan) and scan.nbytes == self._own_scan_bytes(head)
        return scan.nbytes == original.nbytes or np.array_equal(scan.scores, original.scores)

    def _is_paid_for(self, head: Head, scan: Scan) -> bool:
        return scan.nbytes > 0 or _is_reused(scan)

    def _token_scores(self, head: Head, scan: Scan) -> np.ndarray:
        scores = super()._token_scores(head, scan)
        if not (isinstance(scan.notes, Notes) and self._ran_own_scan(head, scan)):
            return scores
        sealed = self._paged_store.sealed(head)
        return np.hstack([self._mean_inputs(head, scan)[0], head.q @ head.k[sealed:].T])

    # Select

    @property
    def _selects_a_union(self) -> bool:
        return not any(map(self._overrides_hook, ("select", "select_by_head", "choose")))

    def _ends_of_text(self, head: Head, size: int) -> np.ndarray:
        config = self._config
        sealed = len(head.k) - len(head.k) % config.page_size
        last_page = config.page_size if config.keep_last_page else 0
        return ends(len(head.k), size, config.sink_tokens, len(head.k) - sealed + last_page)

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        if isinstance(scan.notes, Notes) and len(scan.notes.always) == np.shape(scan.scores)[-1]:
            return scan.notes.always
        return self._ends_of_text(head, scan.block_size)

    _usual_ends = _always_kept  # its config has chosen them

    def _threshold_of(self, head: Head, scan: Scan) -> np.ndarray | None:
        # A rule with state must be asked only once.
        if self._overrides_hook("choose") or (self.stateful and self._overrides_hook("threshold")):
            return None
        if self._overrides_hook("select") and scan.pseudo_max is None:
            return None
        return np.broadcast_to(np.ravel(self.threshold(head, scan)), len(head.q))

    # Store and rest

    @property
    def _kept_store(self) -> Store:
        return STORES[16] if self._replaced_parts.kv_bits == 16 else self._paged_store

    @property
    def _samples(self) -> bool:
        return self._config.sample

    def _drawn_at(self, head: Head, scan: Scan) -> int:
        return scan.notes.length if _is_reused(scan) else len(head.k)

    def _adds_mean(self, head: Head, scan: Scan) -> bool:
        return self._config.adds_mean and scan.nbytes > 0 and not _is_reused(scan)

    def _mean_inputs(self, head: Head, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
        pages = self._paged_store
        if getattr(scan.notes, "original", None) and self._ran_own_scan(head, scan):
            scores = scan.notes.scan
        else:
            scores = super()._token_scores(head, scan)[:, : pages.sealed(head)]
        return scores, pages.mean_values(head)

    # Bytes

    @property
    def _scans_beside_whole_keys(self) -> bool:
        return self._overrides_hook("quantize") and self._config.residual == "whole"

    def _scanned_share(self, head_dim: int) -> float:
        """The share of a key's numbers for which `scan_bits` is paid."""
        if self._scans_beside_whole_keys:
            return channel_count(head_dim, self._config) / head_dim
        return 1.0

    def _extra_scan_bits(self, head_dim: int) -> float:
        """What a subclass's `scan_bits` adds to the config's."""
        if not self._overrides_hook("scan_bits"):
            return 0.0
        said = check_number(f"{self.name}.scan_bits", self.scan_bits(head_dim), 0, 1e6)
        return said - FFD.scan_bits(self, head_dim)

    def _bits(self, head_dim: int) -> Bits:
        bits = Bits.of(self._config, head_dim)
        if extra := self._extra_scan_bits(head_dim):
            bits = bits._replace(scan=bits.scan + extra * self._scanned_share(head_dim))
        return bits._replace(refine=FLOAT_BITS) if self._replaced_parts.kv_bits == 16 else bits

    def _own_scan_bytes(self, head: Head) -> float:
        tokens, dim = head.k.shape
        nothing = np.zeros(tokens // self._config.block_size, bool)
        return count_reads(nothing, tokens, dim, self._config, self._bits(dim)).nbytes

    def _count_reads(self, head: Head, scan: Scan, kept: np.ndarray) -> Reads:
        if not self._ran_own_scan(head, scan):
            return self._count_without_own_scan(head, scan, kept)
        config = self._config
        tokens, dim = head.k.shape
        original = getattr(scan.notes, "original", None) or scan
        if scan.nbytes < original.nbytes:
            raise ValueError(
                f"{self.name}.scan says that it read {scan.nbytes:,.0f} bytes, but its scores are "
                f"from FFD's scan, which reads {original.nbytes:,.0f}. For cheaper codes, say so "
                "in scan_bits. To skip the scan, return self.reuse(head, earlier_scan)"
            )
        if scan.block_size != config.block_size:
            kept = block_max(kept.repeat(scan.block_size)[:tokens], config.block_size)
        bits = self._bits(dim)
        found = count_reads(kept, tokens, dim, config, bits)
        if scan.nbytes > original.nbytes:
            found = found._replace(scan=found.scan + scan.nbytes - original.nbytes)
        if self._overrides_hook("keys_read"):
            sealed = self._paged_store.sealed(head)
            known = kept.repeat(config.block_size)[:sealed] & self._known_keys(head, scan)[:sealed]
            found = found._replace(kept=found.kept - known.sum() * bits.refine * dim / 8)
        return found

    def _count_without_own_scan(self, head: Head, scan: Scan, kept: np.ndarray) -> Reads:
        """No codes were scanned, so whatever else uses the pages pays for them in full."""
        config = self._config
        tokens, dim = head.k.shape
        sealed = tokens - tokens % config.page_size
        store = self._kept_store
        if isinstance(store, Paged) and self._overrides_hook("scan_bits"):
            store = replace(store, code_bits=self.scan_bits(dim))
        attended = kept.repeat(scan.block_size)[:tokens]
        in_tail = attended & (np.arange(tokens) >= sealed)
        unread = ~self._known_keys(head, scan)
        nbytes = store.nbytes(head, attended & unread, attended)
        tail = store.nbytes(head, in_tail & unread, in_tail)

        for_scan = scan.nbytes
        if _is_reused(scan):
            each = _POSITION_BYTES + (_WEIGHT_BYTES if config.sample else 0)
            for_scan += each * np.count_nonzero(kept & ~scan.notes.always)
        if self._adds_mean(head, scan):
            for_scan += 2 * self._paged_store.mean_values(head).size

        for_threshold = 0.0  # FFD's own pseudo-max is paid for, if the rule still uses it
        original: Any = getattr(scan.notes, "original", None)
        is_ffds = original and np.array_equal(original.pseudo_max, np.asarray(scan.pseudo_max))
        if is_ffds and not self._replaced_parts.select:
            keys = attended.copy()
            keys[:sealed] |= reads.read_for_threshold(sealed, _changed(config, ("block_size", 1)))
            scanned = min(sealed, _PAGES_SCANNED_FOR.get(config.pseudo_max, 0) * config.page_size)
            for_threshold = store.nbytes(head, keys & unread, attended) - nbytes
            for_threshold += scanned * self._bits(dim).scan * dim / 8

        usual = count_reads(np.zeros(0, bool), tokens, dim, config, self._bits(dim))
        return usual._replace(
            scan=for_scan,
            threshold=for_threshold,
            kept=nbytes - tail,
            tail=tail,
            attended=int(np.count_nonzero(attended)),
        )

    def _memory_layout(self, head: Head, scan: Scan) -> tuple[Config | None, Bits]:
        bits = self._bits(head.k.shape[1])
        if self._ran_own_scan(head, scan):
            return self._config, bits
        return None, bits._replace(scan=8 * scan.nbytes / head.k.size)

    def _spare_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        config = self._config
        tokens, dim = head.k.shape
        is_usual = self._bits(dim) == Bits.of(config, dim) and scan.block_size == config.block_size
        if not (is_usual and self._ran_own_scan(head, scan)):
            return math.nan
        return reads.spare_bytes(kept, tokens, dim, config)


def _is_reused(scan: Scan) -> bool:
    return isinstance(scan.notes, Notes) and scan.notes.scan is None


class _AnyBits(Config):
    """For a rule whose codes no kernel has to pack."""

    def _checked_bits(self) -> Any:
        check_number("bits", self.bits, 1e-9, 16)
        return self.bits


@lru_cache(1024)
def _changed(config: Config, *settings: tuple[str, Any]) -> Config:
    changed = settings_of(config) | dict(settings)
    kind = Config if changed["bits"] in (1, 2, 4, 8) else _AnyBits
    return kind(**changed, preset_name=vars(config).get("preset_name"))


def _with_whole_bits(config: Config) -> Config:
    if config.bits not in range(1, 9):
        raise ValueError(f"FFD's own quantizer takes 1 to 8 whole bits, got {config.bits}")
    return config
