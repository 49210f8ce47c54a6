"""Record the traces behind the comparison of rules: `python figures/record.py FOLDER`.

Each has all layers of SmolLM2-135M-Instruct at 8K tokens, and takes 210 MB. "tune" texts are for
choosing settings and for calibration, and "test" texts for the figures that are reported.
"""

import argparse
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import ffd_lab as ffd
from ffd_lab.hf import models

MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
TOKENS, ANSWER = 8192, 7
SPREAD = {"steps": 8, "spread": True, "lengths": [6144, TOKENS], "max_tokens": TOKENS}


def source(*modules):
    return "\n".join(Path(module.__file__).read_text("utf-8") for module in modules)


def record(folder):
    model, tokenizer = models.load(MODEL, REVISION)
    licences = Path("/usr/share/common-licenses")
    texts = {
        "tune-prose": topics["specialnames"],
        "tune-code": source(json, json.decoder, json.encoder),
        "test-prose": "\n".join((licences / name).read_text() for name in ("GPL-3", "GFDL-1.3")),
        "test-code": source(argparse),
    }
    jobs = {name: (text, SPREAD) for name, text in texts.items()}
    for name, seed, depth in (("tune-needle", 0, 0.7), ("test-needle", 1, 0.3)):
        essays = licences / "MPL-1.1" if name == "tune-needle" else None
        grid = ffd.evals.needle_grid(
            tokenizer, tokens=[TOKENS], depths=[depth], seed=seed, essays=essays
        )
        # These steps must be the question's and the answer's. So some filler goes, to give them
        # tails of 56 to 71 tokens: half a page on average.
        ids = list(grid[0].prompt)
        del ids[200 : 200 + (len(ids) + ANSWER - 71) % 128]
        jobs[name] = ids, {"steps": 16, "generate": ANSWER}
    for name, (text, options) in jobs.items():
        history = name.startswith("test")
        trace = ffd.hf.capture(model, text, tokenizer=tokenizer, history=history, **options)
        trace.save(folder / f"{name}.safetensors")
        print(name, trace, repr(trace.text(-12)), flush=True)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
