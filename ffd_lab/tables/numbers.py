"""Numbers as spreadsheets write them in different countries."""

import re

import pandas as pd

from ffd_lab._files import PathLike

_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+"
_SPACES = " \u00a0\u202f'"


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:{_GROUPED.format(group + _SPACES)}|[-+]?\d*)"
    return re.compile(rf"\s*(?:{whole}(?:[{decimal}]\d+)?(?:e[-+]?\d+)?(?<=\d)|[-+]?inf)\s*", re.I)


_STYLES = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def with_decimal_points(cells: pd.DataFrame, path: PathLike, doubted: str = ",") -> pd.DataFrame:
    """Text cells, with those columns that hold numbers rewritten as Python writes them.

    The whole table has one decimal mark. If no number settles which, one such as 1,234 is refused
    if its mark is among the `doubted`.
    """
    only: dict[str, str] = {}  # for each mark, a number that only it can explain
    numeric, unsettled = [], None
    for name, column in cells.items():
        words = column.dropna().unique()
        if not all(map(is_number, words)):
            continue
        numeric.append(name)
        for word in words:
            fits = [mark for mark, style in _STYLES.items() if style.fullmatch(word)]
            if len(fits) == 1:
                only.setdefault(fits[0], f"{word!r} in {name}")
            elif set(doubted) & set(word):
                unsettled = f"{word!r} in {name}, where the {'comma' if ',' in word else 'point'}"
    if len(only) == 2:
        raise ValueError(f"{path} mixes decimal points and commas: {' and '.join(only.values())}")
    if unsettled and not only:
        raise ValueError(
            f"{path} has {unsettled} may mark decimals or thousands: save it "
            "with commas between the columns, decimal points and no thousands separator"
        )
    mark, group = (",", ".") if "," in only else (".", ",")
    rewrite = str.maketrans(mark, ".", group + _SPACES)
    return cells.assign(**{str(name): cells[name].str.translate(rewrite) for name in numeric})


def is_number(word: str) -> bool:
    return any(style.fullmatch(word) for style in _STYLES.values())
