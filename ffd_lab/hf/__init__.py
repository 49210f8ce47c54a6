"""FFD and Hugging Face models. Needs torch and transformers.

To follow one decode step, read in this order:

1. `drop_in.enable` checks its arguments and chooses a `SparseAttention`.
2. `hooks.Attachment` makes each layer of the model call that in place of its own attention.
3. `attention.KernelAttention` adds the token to the layer's packed cache, and calls `decode`.

text.py turns texts into ids, characters.py turns them back, models.py loads and runs a model, and
layout.py finds out what its layers do. Rules with no kernel go through rules.py, and `compile=True`
through compiled.py.
"""

from ffd_lab._checks import require

require("ffd_lab.hf", "hf", "torch", "transformers")

from ffd_lab.hf.drop_in import Run, enable  # noqa: E402
from ffd_lab.hf.recording import capture  # noqa: E402

__all__ = ["Run", "capture", "enable"]
