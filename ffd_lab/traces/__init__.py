"""Queries, keys and values to study: recorded from a model, brought by you, or synthetic."""

from pathlib import Path

from ffd_lab.traces.foreign import from_file
from ffd_lab.traces.generator import synthetic
from ffd_lab.traces.trace import Layer, Trace, from_arrays, load
from ffd_lab.traces.trace import check_trace as check_trace

__all__ = [
    "Layer",
    "Trace",
    "example",
    "from_arrays",
    "from_file",
    "load",
    "long_example",
    "synthetic",
]


def example() -> Trace:
    """The bundled trace: SmolLM2-135M-Instruct recalls a password from 3,000 tokens earlier.

    The model is Hugging Face's (Apache-2.0). A language model wrote the text for this project.
    """
    trace = load(Path(__file__).parent / "data" / "example.safetensors")
    trace._code = "ffd.traces.example()"
    return trace


def long_example() -> Trace:
    """One KV head of granite-4.0-350m at 32K tokens, as it looks up numbers planted in a book.

    The model is IBM's (Apache-2.0), and the book is Newton's Opticks. The head is the one of layer
    9 that attends most to the first fact, so it is no fair sample of heads.
    """
    trace = load(Path(__file__).parent / "data" / "long_example.safetensors")
    trace._code = "ffd.traces.long_example()"
    return trace
