"""What goes to a browser: the modules in js/, numbers packed for them, and whole saved pages.

The modules need no build step. They are joined into one script, so their top-level names must
differ, and they may import only as `import { name } from "./file.js"`.
"""

import json
import re
import secrets
import zlib
from base64 import b64encode
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

_FOLDER = Path(__file__).parent / "js"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.M)


@cache
def script(entry: str) -> str:
    """A module joined with all that it imports, since a widget or a page loads only one file."""
    done: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in done:
            text = (_FOLDER / name).read_text("utf-8")
            for needed in _IMPORT.findall(text):
                add(needed)
            done[name] = _IMPORT.sub("", text)

    add(entry)
    return "\n".join(done.values())


def style(name: str = "style.css") -> str:
    return (_FOLDER / name).read_text("utf-8")


def pack(tree: Any) -> bytes:
    """JSON that may hold arrays, compressed. js/packed.js opens it, with the arrays flattened."""
    planes: list[bytes] = []

    def describe(x: np.ndarray) -> dict[str, Any]:
        at = sum(map(len, planes))
        # All first bytes, then all second bytes: neighbours are then alike.
        by_number = np.ascontiguousarray(x).reshape(-1).view(np.uint8).reshape(-1, x.itemsize)
        planes.extend(plane.tobytes() for plane in by_number.T)
        return {"array": x.dtype.name, "at": at, "length": x.size}

    text = json.dumps(tree, default=describe, allow_nan=False, separators=(",", ":")).encode()
    # Runs are all that noise has, and a flush gives each plane a Huffman code of its own.
    deflate = zlib.compressobj(strategy=zlib.Z_RLE if planes else zlib.Z_DEFAULT_STRATEGY)
    parts = [len(text).to_bytes(4, "little") + text, *planes]
    packed = (deflate.compress(part) + deflate.flush(zlib.Z_BLOCK) for part in parts)
    return b"".join(packed) + deflate.flush()


def fragment(entry: str, data: Any) -> str:
    """HTML in which `showSaved` of a module draws `data`. Its bytes go as base64."""
    text = json.dumps(data, default=lambda x: b64encode(x).decode(), allow_nan=False)
    text = text.replace("<", "\\u003c")  # or a user's text could end the script
    name = f"ffd-{secrets.token_hex(4)}"
    return f"""<style>{style()}</style>
<div id="{name}"><noscript>This picture needs JavaScript.</noscript></div>
<script type="application/json">{text}</script>
<script type="module">
{script(entry)}
const savedIn = document.getElementById("{name}");
showSaved(savedIn, JSON.parse(savedIn.nextElementSibling.text));
</script>"""


def page(title: str, body: str, head: str = "") -> str:
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>body {{ max-width: 1100px; margin: auto; padding: 12px; font-family: system-ui }}</style>
{head}
</head>
<body>
{body}
</body>
</html>
"""
