"""Downloads from the Hugging Face hub that end, with the files or with the reason."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants, get_session

from ffd_lab._checks import first_line


@contextmanager
def downloading(what: str, advice: str) -> Iterator[dict[str, Any]]:
    """Gives the options for a download, and turns its failure into a `ValueError` about `what`.

    If the hub does not answer, only files that were downloaded before are used.
    """
    hooks = get_session().event_hooks["request"]
    hooks.append(_limit_waiting)
    silence = _why_silent()
    try:
        yield {"local_files_only": silence is not None}
    except Exception as error:  # a failed download comes as any of a dozen types
        cause = first_line(error)
        if silence is not None:
            cause = f"the hub does not answer ({silence}). {cause}"
        raise ValueError(f"cannot {what}: {cause.rstrip('.: ')}. {advice}") from error
    finally:
        hooks.remove(_limit_waiting)


def _why_silent() -> str | None:
    try:
        get_session().head(constants.ENDPOINT, follow_redirects=False)
    except Exception as error:
        return first_line(error)
    return None


def _limit_waiting(request: Any) -> None:
    """Some of the hub's requests have no time limit, and would wait for ever."""
    phases = ("connect", "read", "write", "pool")
    request.extensions["timeout"] = dict.fromkeys(phases, constants.HF_HUB_DOWNLOAD_TIMEOUT)
