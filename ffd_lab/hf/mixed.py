"""Cache layers that hold a recurrent state beside their keys and values, as Falcon-H1's do."""

from typing import Any

from transformers.cache_utils import LinearAttentionLayer


def is_mixed(stock: Any) -> bool:
    return isinstance(stock, LinearAttentionLayer)


class WithState(LinearAttentionLayer):
    """The first base of such a layer. The second, `_keys`, holds the keys and values."""

    _keys: Any
    is_compileable = False

    def __init__(self, stock: Any, *arguments: Any) -> None:
        self.__dict__.update(vars(stock))
        self._keys.__init__(self, *arguments)

    def lazy_initialization(self, *keys_and_values: Any, **states: Any) -> None:
        (LinearAttentionLayer if states else self._keys).lazy_initialization(
            self, *keys_and_values, **states
        )

    def reset(self) -> None:
        super().reset()
        self._keys.reset(self)

    def reorder_cache(self, indices: Any) -> None:
        super().reorder_cache(indices)
        self._keys.reorder_cache(self, indices)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self._keys.crop(self, tokens_to_remove)

    def get_seq_length(self) -> int:
        return self._keys.get_seq_length(self)
