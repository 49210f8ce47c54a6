"""The course as static pages, which nbconvert makes of the notebooks as they are saved."""

import re
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import matplotlib
import nbformat
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import math_to_image
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments.formatters import HtmlFormatter

from ffd_lab import _files, widgets
from ffd_lab._files import PathLike, check_writable, write_text
from ffd_lab.course import live as live_site
from ffd_lab.widgets import browser, curves

_MARK = '<meta name="generator" content="ffd-lab site">'
_TITLE = "Sparse attention for long-context decoding"
_PICTURE = "This is a picture. To use the explorer and its controls, run the notebook."
_ONE_RULE = "This view is live, with the rule that it opens on. The notebook has the others."
_FINISHED = "These curves are live, but their sweep is finished. The notebook can add to it."
# In a notebook's Markdown, words about controls that a page lacks. They may be a list's whole item.
_NOTEBOOK_ONLY = re.compile(r'(^- )?<span class="notebook-only">.*?</span>(?(1)\n?)', re.M | re.S)
_INTRODUCTION = f"""# {_TITLE}

For each token that it writes, a language model reads the keys and values of all the text so far.
Most of them hardly matter. Faster Flash Decoding (FFD) scans a 2-bit copy of the keys, keeps the
blocks that score within δ of the best, and attends only those.

Below, one head of a real model recalls a password. **Drag the orange line** to change δ.
"""
_INVITATION = f"""**[Solve the puzzles in your browser]({live_site.ADDRESS})**, and build FFD
yourself. There is nothing to install. The first start takes up to a minute.
"""
_ONLY_TO_READ = "This page only shows the puzzles. To solve them, run the notebook."
_CREDIT = """The method is from *Faster Than Flash: Exploiting Attention Sparsity for Efficient
Long-Context Decoding* by Zhigeng Liu and others (ICML 2026). This course is part of ffd_lab, which
is independent of them. With that installed, `ffd-lab notebooks FOLDER` gives you these pages as
notebooks to run.
"""


def build(folder: PathLike, live: bool = False) -> Iterator[Path]:
    """Write index.html and a page for each notebook. Only pages made this way are replaced.

    With `live`, also write the puzzles that run in the browser, and link to them.

    The host must serve .mjs files as JavaScript. Markdown in `<span class="notebook-only">` is left
    out, for words about what needs Python.
    """
    folder = Path(folder)
    sources = sorted(_files.bundled_folder("notebooks").glob("*.ipynb"))
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and not a folder")
    notebooks = {f"{path.stem}.html": nbformat.read(path, as_version=4) for path in sources}
    titles = {"index.html": _TITLE}
    titles |= {name: x.cells[0].source.split("\n")[0].strip("# ") for name, x in notebooks.items()}
    for path in (folder / name for name in titles):
        if path.is_dir() or (path.exists() and _MARK.encode() not in path.read_bytes()):
            raise ValueError(
                f"{path} exists, and is not a page of this site: choose another folder"
            )
    if live:  # first, since it is what may fail
        yield live_site.build(folder)
    invitation = _markdown(_INVITATION) if live else ""
    folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder / "index.html")
    (folder / ".nojekyll").touch()  # GitHub Pages then serves the files as they are
    for name in titles:
        content = _chapter(notebooks[name]) if name in notebooks else _index(titles, invitation)
        if Path(name).stem == Path(live_site.NOTEBOOK).stem:
            content = content.replace("</h1>", f"</h1>{invitation or _markdown(_ONLY_TO_READ)}", 1)
        write_text(folder / name, _page(name, titles, content))
        yield folder / name


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _formula(body)

    def block_math(self, body: str) -> str:
        return "<span class='display'>" + _formula(body.replace("\\frac", "\\dfrac")) + "</span>"

    def link(self, text: str, url: str, title: str | None = None) -> str:
        is_chapter = url.endswith(".ipynb") and "/" not in url
        return super().link(text, url.replace(".ipynb", ".html") if is_chapter else url, title)


def _markdown(source: str) -> str:
    return MarkdownWithMath(renderer=_Renderer(escape=False)).render(_NOTEBOOK_ONLY.sub("", source))


def _formula(latex: str) -> str:
    """A formula as an image of outlines, so that a reader needs no script and no font."""
    drawn = latex.strip().replace("\n", " ")
    drawn = drawn.replace("\\lVert", "\\Vert").replace("\\rVert", "\\Vert")
    font = FontProperties(size=13, math_fontfamily="stix")
    svg = BytesIO()
    with matplotlib.rc_context({"savefig.transparent": True, "svg.fonttype": "path"}):
        depth = math_to_image(f"${drawn}$", svg, font, format="svg")
    source = f"data:image/svg+xml;base64,{b64encode(svg.getvalue()).decode()}"
    style = f"vertical-align: {-depth:.1f}pt"
    return f'<img class="formula" alt="{escape(latex)}" style="{style}" src="{source}">'


def _chapter(notebook: nbformat.NotebookNode) -> str:
    views: dict[str, str] = {}  # they go in afterwards, since the converter rewrites HTML
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        if "ffd_lab" in output.get("metadata", ()):
            place = f"<!-- view {len(views)} -->"
            views[place] = _explorer(output)
            output.data = {"text/html": place}
    exporter = HTMLExporter(
        template_name="basic", exclude_input_prompt=True, exclude_output_prompt=True
    )
    exporter.filters = {"markdown2html": _markdown}
    html, _ = exporter.from_notebook_node(notebook)
    for place, view in views.items():
        html = html.replace(place, view)
    return html


def _explorer(output: nbformat.NotebookNode) -> str:
    """An explorer's saved output as a live view if that can be made, or else as its picture."""
    recipe = output.metadata["ffd_lab"]["live"]
    if recipe is None:
        picture = f"data:image/png;base64,{output.data['image/png']}"
        width = output.metadata["image/png"]["width"]
        view, words = f'<img alt="An explorer" width="{width}" src="{picture}">', _PICTURE
    elif saved := recipe.get("saved"):
        saved["data"]["curves"] = curves.looks(saved["data"]["curves"])  # the notebook may be older
        view, words = browser.fragment("fronts-page.js", saved), _FINISHED
    else:
        explorer = getattr(widgets, recipe["maker"])(**recipe["arguments"])
        view, words = explorer._view.fragment(), _ONE_RULE
    return f'{view}<p class="aside">{words}</p>'


def _index(titles: dict[str, str], invitation: str) -> str:
    chapters = "".join(f"<p>{_link(name, title)}</p>" for name, title in list(titles.items())[1:])
    view = widgets.explore(layer=18, head=7, step=2)._view.fragment()
    course = f"<h2>The course</h2>{chapters}"
    return _markdown(_INTRODUCTION) + view + invitation + course + _markdown(_CREDIT)


def _link(name: str, text: str, more: str = "") -> str:
    return f'<a href="{name}"{more}>{escape(text)}</a>'


def _page(name: str, titles: dict[str, str], content: str) -> str:
    menu = "".join(
        _link(other, title, ' aria-current="page"' if other == name else "")
        for other, title in (titles | {"index.html": "Start"}).items()
    )
    footer = ""
    for before, after in pairwise(titles):
        if after == name:
            footer += _link(before, f"← {titles[before]}", ' rel="prev"')
        if before == name:
            footer += _link(after, f"{titles[after]} →", ' rel="next"')
    style = browser.style("drawn.css") + Path(__file__).with_name("site.css").read_text("utf-8")
    for scheme, theme in (("light", "default"), ("dark", "github-dark")):
        rules = HtmlFormatter(style=theme).get_token_style_defs(".highlight")
        style += f"@media (prefers-color-scheme: {scheme}) {{ {' '.join(rules)} }}\n"
    body = f"<nav>{menu}</nav><main>{content}<footer>{footer}</footer></main>"
    return browser.page(titles[name], body, f"{_MARK}\n<style>{style}</style>")
