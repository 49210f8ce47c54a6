"""FFD and Hugging Face models. Needs torch and transformers."""

from ffd_lab._checks import require

require("ffd_lab.hf", "hf", "torch", "transformers")

from ffd_lab.hf.drop_in import Run, enable  # noqa: E402
from ffd_lab.hf.recording import capture  # noqa: E402

__all__ = ["Run", "capture", "enable"]
