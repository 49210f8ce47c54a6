"""The manual's examples run, and its links lead somewhere."""

import re
import warnings
from pydoc_data.topics import topics

import pytest
from support import ROOT

import ffd_lab as ffd

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "figures/README.md"]


def examples(page, fence):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def pages(chosen):
    return pytest.mark.parametrize("page", list(filter(chosen, PAGES)), ids=lambda page: page.name)


@pages(lambda page: examples(page, "python"))
@pytest.mark.filterwarnings("error::UserWarning")
def test_examples_that_need_no_model(page, tmp_path, monkeypatch, user_rules):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page, "python")), {"__name__": "__main__"})


@pages(lambda page: examples(page, "py"))
def test_examples_on_a_tiny_model(page, tmp_path, monkeypatch, real_model):
    from tiny_models import tiny

    monkeypatch.chdir(tmp_path)
    tokenizer, text = real_model[1], topics["specialnames"][:8000]
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "hidden_size": 16}
    scope = {"ffd": ffd, "model": tiny("llama", **sizes), "tokenizer": tokenizer, "text": text}
    scope["inputs"] = tokenizer(text[:2000], return_tensors="pt")
    for example in examples(page, "py"):
        code = compile(example, page.name, "exec")
        if not example.startswith("# Needs "):
            with warnings.catch_warnings(action="ignore"):  # a random model fills no table
                exec(code, scope)


@pages(None)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
