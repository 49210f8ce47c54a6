"""The repository's notebooks and result tables, which a wheel carries inside the package."""

from pathlib import Path


def folder(name: str) -> Path:
    """Where "notebooks" or "figures" is, installed or in a clone."""
    package = Path(__file__).resolve().parent
    installed = package / f"_{name}"
    return installed if installed.is_dir() else package.parent / name
