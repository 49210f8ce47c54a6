"""The linked view, the sweep's curves and the site as saved pages, against the reference."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pytest
from browsing import grab_line
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from support import ROOT, peaked, shown_by, small_trace, wait_for_view

import ffd_lab as ffd
from ffd_lab.cli import main
from ffd_lab.course import site as site_maker
from ffd_lab.methods import FFD, Method, Scan, block_max, top
from ffd_lab.widgets import explore, explore_heads, explore_sweep, scenes
from ffd_lab.widgets.scenes import Masks, saved_view, stops_of

COMBINED = "pqcache+top-delta+kv8+sample"
PHONE = {"width": 375, "height": 667}
HOSTILE = "</script><img src=x onerror='window.ran=1'><!--$a$ \\   𝒳"

# Sets layer, head, step and the knob in one call. Playwright's own actions each wait for frames.
CHOOSE = """([place, value]) => {
    ["layer", "head", "step"].forEach((name, i) => {
        const menu = document.querySelector(`select[aria-label=${name}]`);
        menu.selectedIndex = place[i];
        menu.dispatchEvent(new Event("change"));
    });
    const slider = document.querySelector("input[type=range]");
    slider.value = value;
    for (const kind of ["input", "change"]) slider.dispatchEvent(new Event(kind));
}"""


@dataclass
class Floor(FFD):
    """Keeps less as its knob grows."""

    floor: float = 0.0
    values = (-4.0, 0.0, 4.0)

    def threshold(self, head, scan):
        return np.full(len(head.q), self.floor)


@dataclass
class Coarse(Method):
    """Its knob changes its blocks, and at one value it fails."""

    size: int = 6
    values = (4, 6, 9, 16)

    def scan(self, head):
        scores = block_max(head.exact, self.size) * (1 // (self.size != 9))
        return Scan(scores, nbytes=head.k.size / self.size, block_size=self.size)

    def select(self, head, scan):
        return top(scan.scores.max(axis=0), 0.2)


@pytest.fixture
def show(page, tmp_path):
    """Saves an explorer and opens the file, which may ask for nothing else."""
    asked = []
    page.on("request", lambda request: asked.append(request.url))

    def open_saved(explorer, **choices):
        page.goto(explorer.save_html(tmp_path / "view.html", **choices).as_uri())
        page.locator("select option").first.wait_for(state="attached")
        return page

    yield open_saved
    assert all(url.endswith("view.html") or url.startswith("blob:") for url in asked)


def turn(page, value):
    page.locator("input[type=range]").first.fill(f"{value:g}")


def shading(page):
    """The first token of the passage, and whether each of its tokens is shaded as read."""
    first = int(
        re.search(r"tokens ([\d,]+)–", page.locator(".ffd-text").inner_text())[1].replace(",", "")
    )
    classes = page.locator(".ffd-passage span").evaluate_all("all => all.map(x => x.className)")
    return first, np.array([bool(re.search("kept|anyway|sampled", x)) for x in classes]), classes


def worded(trace):
    trace.tokens = tuple(f" w{i}" for i in range(max(trace.positions) + 1))
    return trace


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=20)))
@settings(deadline=None, derandomize=True)
def test_masks_hold_any_choices_and_nested_ones_need_no_flips(rows):
    np.testing.assert_array_equal(Masks.of(list(rows)).rows(len(rows)), rows)
    nested = np.logical_or.accumulate(rows)
    assert Masks.of(list(nested)).flips is Masks.of(list(nested[::-1])).flips is None


@pytest.mark.filterwarnings("ignore:.*not consecutive")
@pytest.mark.parametrize(
    "name", [*ffd.methods.names(), COMBINED, "MeanKey", "Rotating", "Sticky", "Floor", "MeanKey+"]
)
def test_what_is_shown_is_what_the_rule_does(name, show, user_rules):
    combined = ffd.methods.combine(user_rules["MeanKey"], "top-delta", kv_bits=8, rest="sample")
    rule = ffd.methods.get((user_rules | {"Floor": Floor, "MeanKey+": combined}).get(name, name))
    trace, rng = worded(small_trace(420, steps=2)), np.random.default_rng(0)
    page, stops = show(explore(trace, method=rule)), list(stops_of(rule).items())
    for i in [0, len(stops) - 1, *rng.integers(len(stops), size=3)]:
        (value, setting), place = stops[i], rng.integers([2, 4, 2]).tolist()
        page.evaluate(CHOOSE, [place, f"{value:g}"])
        wait_for_view(page, trace, setting, *place)
        found = trace.explain(setting, place[0], place[2])
        first, shaded, _ = shading(page)
        read = found.attended[0, place[1]].repeat(found.block_size)[first : first + len(shaded)]
        np.testing.assert_array_equal(shaded, np.r_[read, np.ones(len(shaded) - len(read), bool)])


@pytest.mark.parametrize(("preset", "decimals"), [("centered", 2), ("lean", 1)])
def test_each_blocks_scores_weight_and_reason(preset, decimals, show, example):
    page = show(explore(layer=18, head=7, step=2, preset=preset), layers=[18], steps=[2])
    found = example.explain(ffd.Config.preset(preset), 18, 2)
    chosen, attended, size = found.chosen[0], found.attended[0, 7], found.block_size
    first, _, _ = shading(page)
    seen, tip = set(), page.locator(".ffd-scores .ffd-tip")
    for block in [*range(-(-first // size), (first + 300) // size)][:: 1 + 11 * (size == 1)]:
        page.locator(".ffd-passage span").nth(block * size - first).dispatch_event("click")
        text = tip.inner_text()
        assert text.replace(",", "").startswith(f"Token{'s' * (size > 1)} {block * size}")
        for name, x in (("scan", found.scan_block_scores), ("exact", found.exact_block_scores)):
            floored, score = re.search(rf"{name} score (≤ )?(\S+)", text).groups()
            miss = x[0, 7, block] - float(score)
            assert (miss if floored else abs(miss)) <= 0.501 * 10**-decimals
        weight = float(re.search(r"weight <?(\S+)%", text)[1])
        assert weight == pytest.approx(100 * found.block_mass[0, 7, block], abs=0.011)
        others = " and ".join(str(head) for head in (6, 8) if chosen[head, block])
        reason = "own score reaches" if chosen[7, block] else f" {others} share"
        seen.add(reason := reason if attended[block] else "is below the threshold")
        assert reason in text
    assert len(seen) >= 2 + (size == 1)


def test_a_sampled_token_says_how_often_it_counts(show, example):
    page = show(explore(layer=2, head=4, step=2, method="fast:6"), layers=[2], steps=[2])
    counts = example.explain("fast:6", 2, 2).counts[0, 1]
    first, _, classes = shading(page)
    sampled = [i for i, x in enumerate(classes) if "sampled" in x]
    assert sampled == np.flatnonzero(counts[first : first + len(classes)] > 1).tolist() != []
    for i in sampled[:12]:
        page.locator(".ffd-passage span").nth(i).dispatch_event("click")
        text = page.locator(".ffd-scores .ffd-tip").inner_text().replace(",", "")
        times = float(re.search(r"So it counts (\S+) times", text)[1])
        assert times == pytest.approx(counts[first + i], rel=0.11)


def test_the_picture_is_the_control(show, example):
    page = show(explore_heads(layer=18, head=7, step=2), layers=[2, 18, 26])
    found, rows = example.explain("centered:5", 18, 2), page.locator(".ffd-list button")
    (wrong,) = np.flatnonzero(found.wrongly_skipped[0, 7])
    word = example.tokens[16 * wrong + found.weights[0, 7, 16 * wrong :][:16].argmax()]
    assert rows.first.inner_text().startswith("wrongly skipped")
    assert rows.first.locator("mark").text_content() == word

    x, y = grab_line(page)
    page.mouse.move(x, y - 10, steps=4)
    page.mouse.up()
    delta = float(page.get_by_label("δ as a number").input_value())
    assert delta < 4
    wait_for_view(page, example, f"centered:{delta}", 18, 7, 2)
    box, line = page.locator(".ffd-scores").bounding_box(), page.locator("canvas[data-line]")
    assert box["y"] + float(line.get_attribute("data-line")) == pytest.approx(y - 10, abs=1)

    def across(token):
        return box["x"] + 52 + (box["width"] - 60) * token / 4288

    page.mouse.move(across(4280), box["y"] + 12)
    assert "end of the text" in page.locator(".ffd-scores .ffd-tip").inner_text()
    page.mouse.move(across(2000), y + 40)
    page.mouse.down()
    page.mouse.move(across(2300), y + 40, steps=3)
    page.mouse.up()
    page.get_by_role("button", name="Show all").wait_for()
    page.mouse.move(across(2144), box["y"] + 3)
    middle = re.search(r"Tokens ([\d,]+)", page.locator(".ffd-scores .ffd-tip").inner_text())[1]
    assert 2100 < int(middle.replace(",", "")) < 2200

    page.get_by_placeholder("Search the text").fill("LIGHTHOUSE   door")
    places = example.find("lighthouse door")
    page.get_by_text(f"1 of {len(places)}").wait_for()
    marked = page.locator("[data-found]")
    marked.first.wait_for()
    assert "".join(marked.all_text_contents()) == example.text(places[0].start, places[0].stop)

    heads, steps = (page.locator(x).first.bounding_box() for x in (".ffd-heads", ".ffd-steps"))
    page.mouse.click(heads["x"] + heads["width"] - 10, heads["y"] + 4)
    page.mouse.click(steps["x"] + 100, steps["y"] + 3)
    wait_for_view(page, example, f"centered:{delta}", 26, 0, 0)
    page.mouse.move(heads["x"] + 40, heads["y"] + 4)
    error = ffd.sweep(example, f"centered:{delta}", layers=[2], heads=[0]).error.item()
    assert f"output error {error:.3f}" in page.locator(".ffd-heads .ffd-tip").first.inner_text()


def test_the_keyboard_reaches_everything(show, example):
    page = show(explore(layer=18, head=7, step=2), layers=[10, 18], steps=[2, 3])
    for control, keys in (
        ("input[type=range]", ["ArrowRight", "PageUp"]),
        (".ffd-scores canvas", ["ArrowUp", "+", "ArrowRight"]),
        (".ffd-curve canvas", ["ArrowRight", "ArrowRight"]),
        (".ffd-heads canvas", ["ArrowLeft", "ArrowUp"]),
        (".ffd-steps canvas", ["ArrowDown"]),
    ):
        for key in keys:
            page.locator(control).first.press(key)
    wait_for_view(page, example, "centered:6.2", 10, 6, 3)
    assert page.get_by_role("button", name="Show all").is_visible()


def test_the_search_counts_what_the_step_sees(show):
    page = show(explore(worded(small_trace())))  # its steps see 226, 263 and 300 tokens
    page.get_by_placeholder("Search the text").fill("w25")
    for step, count in ((2, "1 of 11"), (0, "1 of 1"), (1, "1 of 11")):
        page.get_by_label("step", exact=True).select_option(index=step)
        page.get_by_text(count, exact=True).wait_for(timeout=10_000)


@pytest.mark.parametrize("words", ["Blue كلمة السر هي", "Blue היא מילת הקוד", "كلمة is the word"])
def test_a_passage_runs_the_way_of_most_of_its_words(words, show):
    trace = small_trace()
    trace.tokens = tuple(f"{word} " for word in words.split()) * 75
    page = show(explore(trace))
    first, second = (page.locator(".ffd-passage span").nth(i).bounding_box() for i in (0, 1))
    assert (first["x"] > second["x"]) == words.startswith("Blue")
    direction = page.locator(".ffd-list .ffd-words").first.get_attribute("dir")
    assert (direction == "rtl") == words.startswith("Blue")


def by_bytes(text):
    """A token for each byte. As in a captured trace, a character's text is that of its last."""
    return tuple(x for letter in text for x in [*[""] * (len(letter.encode()) - 1), letter])


@pytest.mark.parametrize(
    "written",
    ["灯|塔|的|密|码|👩‍👧|。", "ร|หั|ส|ผ่|า|น|คื|อ|น้ำ", "كَ|لِ|مَ|ة| |שָׁ|ל|וֹ|ם"],
    ids=["Chinese", "Thai", "Arabic"],
)
def test_characters_of_several_tokens_are_shaded_marked_and_found_whole(written, show):
    characters = written.split("|") * 30
    owner = np.repeat(range(len(characters)), [len(x.encode()) for x in characters])[:300]
    trace = small_trace()
    trace.tokens = by_bytes("".join(characters))[:300]
    page = show(explore(trace, method="lean:3"))
    whole = owner[-1]  # the text may end within the next
    spans = page.locator(".ffd-passage span")
    assert spans.all_text_contents()[:whole] == characters[:whole]
    found = trace.explain("lean:3", 1)
    read = np.r_[found.attended[0, 0], np.ones(44, bool)]
    is_wrong = np.bincount(owner[:256], found.wrongly_skipped[0, 0], whole + 1) > 0
    np.testing.assert_array_equal(shading(page)[1], (np.bincount(owner, read) > 0) & ~is_wrong)

    for row in page.locator(".ffd-list button").all():
        token = int(row.locator("> .ffd-faint").inner_text())
        assert row.locator("mark").text_content() == characters[owner[token]]
    spans.nth(owner[150]).click()
    tip = page.locator(".ffd-scores .ffd-tip")
    strongest = np.where(owner == owner[150], found.weights[0, 0], -1).argmax()
    assert owner[int(re.match(r"Token (\d+)", tip.inner_text())[1])] == owner[strongest]
    around = characters[max(0, owner[150] - 12) : owner[150] + 13]
    assert tip.locator(".ffd-words").text_content() == "".join(around)

    page.get_by_placeholder("Search the text").fill(phrase := "".join(characters[1:4]))
    places = trace.find(phrase)
    page.get_by_text(f"1 of {len(places)}").wait_for()
    marked = spans.evaluate_all("all => all.flatMap((x, i) => ('found' in x.dataset ? [i] : []))")
    assert marked == sorted({owner[token] for place in places for token in place})
    for label in page.get_by_label("step", exact=True).locator("option").all_text_contents():
        words = label.partition("…")[2].rstrip("\u2069")
        assert len(words) >= 4
        assert unicodedata.category(words[0]) != "Mn"


@pytest.fixture
def phone(browser):
    opened = browser.new_page(viewport=PHONE, has_touch=True, is_mobile=True)
    yield opened
    opened.close()


def swipe(page, chart, start, by):
    """Move a finger from a point of a chart. Gives how far the page scrolls."""
    chart.evaluate("x => x.scrollIntoView({block: 'center'})")
    box, before = chart.bounding_box(), page.evaluate("scrollY")
    session = page.context.new_cdp_session(page)
    for i, kind in enumerate(["touchStart", *["touchMove"] * 4]):
        x, y = np.add([box["x"], box["y"]], start) + np.multiply(by, i / 4)
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    page.wait_for_timeout(150)  # at rest, so that the page does not glide on
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    return page.evaluate("scrollY") - before


def test_a_finger_scrolls_taps_drags_and_zooms(phone, tmp_path):
    explorer = explore_heads(worded(small_trace()))
    phone.goto(explorer.save_html(tmp_path / "view.html").as_uri())
    scores, delta = phone.locator("canvas[data-line]"), phone.get_by_label("δ as a number")
    line, before = float(scores.get_attribute("data-line")), shown_by(phone)
    charts = phone.locator("canvas").all()
    for chart in charts:
        height = line + 40 if chart.get_attribute("data-line") else 20
        assert swipe(
            phone, chart, (200, height), (0, 60 if phone.evaluate("scrollY") > 500 else -60)
        )
    assert shown_by(phone) == before
    assert swipe(phone, scores, (150, line + 10), (0, 30)) == 0
    assert float(delta.input_value()) > 6
    swipe(phone, scores, (100, 10), (100, 0))
    phone.get_by_role("button", name="Show all").tap()
    for tapped in (*charts, phone.locator(".ffd-list button").first):
        tapped.tap()
        box = phone.locator(".ffd-tip:visible").bounding_box(timeout=10_000)
        assert 0 <= box["x"] <= PHONE["width"] - box["width"]
        assert 0 <= box["y"] <= PHONE["height"] - box["height"]


def test_two_rules_at_equal_bytes(show, example):
    explorer = explore(layer=18, head=7, step=2, against="sparq")
    page = show(explorer, layers=[18], steps=[2])
    for delta in (4, 7):
        turn(page, delta)
        wait_for_view(page, example, f"centered:{delta}", 18, 7, 2)
        budget = re.search(
            r"Pink: sparq at budget = (\S+)", page.locator(".ffd-note").inner_text()
        )[1]
        ours, theirs = (example.explain(x, 18, 2) for x in (f"centered:{delta}", f"sparq:{budget}"))
        nbytes = [x._decision.reads[2].nbytes for x in (ours, theirs)]
        assert nbytes[1] == pytest.approx(nbytes[0], rel=0.03)
        read = np.r_[ours.attended[0, 7].repeat(16), np.ones(64, bool)]
        differ = read != theirs.attended[0, 7]
        page.get_by_text(f"differ on {differ.sum():,} tokens").wait_for()
        heaviest = page.locator(".ffd-list button", has_text="only").first.inner_text()
        assert f"{(ours.weights[0, 7] * differ).argmax():,}" in heaviest
        first, _, classes = shading(page)
        assert ["rival" in x for x in classes] == theirs.attended[0, 7, first:][:300].tolist()
        explorer.delta.value = delta
        assert f"against='sparq:{budget}'" in explorer.code()
    assert page.locator(".ffd-numbers tr").first.inner_text().split() == ["centered", "sparq"]
    turn(page, 0)
    page.get_by_text("Unequal bytes").wait_for()


def test_a_combined_rule_as_the_rival_and_in_a_sweeps_page(show):
    page = show(explore_heads(trace := worded(small_trace()), against=COMBINED))
    wait_for_view(page, trace, "centered:5", 1, 0, 2)
    delta = re.search(r"sample at δ = (\S+)", page.locator(".ffd-note").inner_text())[1]
    first, _, classes = shading(page)
    theirs = trace.explain(f"{COMBINED}:{delta}", 1).attended[0, 0, first:]
    assert ["rival" in x for x in classes] == theirs.tolist()
    show(explore_sweep(trace, COMBINED, points=2)).locator("canvas").press("ArrowRight")
    assert page.locator(".ffd-tip b").inner_text().startswith(f"{COMBINED} delta=")


def test_a_knob_that_changes_the_blocks_or_fails(show):
    page = show(explore(trace := worded(small_trace()), method=Coarse))
    for size in (4, 16):
        turn(page, size)
        read = trace.explain(Coarse(size), 1).attended[0, 0].repeat(size)[:300]
        np.testing.assert_array_equal(shading(page)[1], read)
    turn(page, 9)
    page.get_by_text("The rule fails here. ZeroDivisionError").wait_for()
    assert shown_by(page)["output error"] == "–"


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("maker", [explore, explore_sweep])
def test_users_text_stays_text(maker, tokens, show, mean_key):
    q, k, v = peaked(tokens)
    trace = ffd.traces.from_arrays(
        q, k[0], v[0], tokens=[HOSTILE] * tokens, info={"model": HOSTILE}
    )
    rule = type("Named", (mean_key,), {"name": HOSTILE})()
    page = show(maker(trace, **{"method" + "s" * (maker is explore_sweep): rule}))
    page.locator("canvas").first.press("ArrowRight")
    assert HOSTILE in page.locator(".ffd-tip").first.text_content()
    assert HOSTILE in page.locator("h1").text_content()
    assert (page.locator("img").count(), page.evaluate("window.ran")) == (0, None)


def test_the_sweeps_curves(show):
    explorer = explore_sweep(small_trace(), ["centered", "quest"], points=3, hidden=["centered"])
    page, best = show(explorer), explorer.table().iloc[-1]
    chart, box = page.locator("canvas"), page.locator("canvas").bounding_box()
    page.get_by_label("y", exact=True).select_option(label="share kept")
    # The most kept is at the most traffic: at the top, and somewhere along the right half.
    for share in np.linspace(1, 0.5, 40):
        page.mouse.move(box["x"] + share * box["width"], box["y"] + 19)
        if page.locator(".ffd-tip").is_visible():
            break
    assert page.locator(".ffd-tip b").inner_text() == "quest budget=0.8"
    page.mouse.down()
    page.mouse.up()
    cells = page.locator(".ffd-pins td").all_text_contents()
    expected = pytest.approx([best[x] for x in ("kept", "traffic", "mass", "error")], abs=5e-4)
    assert (cells[1], list(map(float, cells[2:6]))) == ("quest budget=0.8", expected)
    for name in ("quest", "centered"):
        page.get_by_role("button", name=name, exact=True).click()
    chart.press("ArrowRight")
    assert page.locator(".ffd-tip b").inner_text() == "centered delta=1"


@pytest.mark.parametrize(
    "rules", [["centered"], pytest.param(["lean", "sparq"], marks=pytest.mark.slow)]
)
def test_a_page_of_the_bundled_trace_is_small(rules, tmp_path):
    assert explore(method=rules).save_html(tmp_path / "view.html").stat().st_size < 5e6


def test_a_page_that_cannot_be_is_refused_and_nothing_is_lost(tmp_path, monkeypatch):
    (path := tmp_path / "view.html").write_text("mine")
    monkeypatch.setattr(scenes, "LARGEST_PAGE", 5e5)
    for choices, words in (
        ({}, r"about \d+ MB, and the limit is 0.5 MB.*layers="),
        ({"layers": [3]}, "layers must be one of 2, 10"),
        ({"steps": [8]}, "steps"),
        ({"steps": []}, "steps"),
    ):
        with pytest.raises(ValueError, match=words):
            explore().save_html(path, **choices)
    with pytest.raises(ValueError, match="drawn by Python"):
        ffd.widgets.explore_roofline().save_html(path)
    assert path.read_text() == "mine"
    assert explore().save_html(path, layers=[2], steps=[-1]).stat().st_size < 5e5


def test_a_page_half_again_too_large_is_refused_early(tmp_path, monkeypatch):
    scanned = []

    class Counted(Coarse):
        values = (4,)

        def scan(self, head):
            scanned.append((head.layer, head.index))
            return super().scan(head)

    trace = small_trace(2000, layers=20, steps=2)
    page = explore(trace, method=Counted(4)).save_html(tmp_path / "view.html").read_text("utf-8")
    (data,) = re.findall(r'"scene": \{.*?\}', page)
    monkeypatch.setattr(scenes, "LARGEST_PAGE", len(data) / 1.5)
    scanned.clear()
    with pytest.raises(ValueError, match="the limit is"):
        explore(trace, method=Counted(4)).save_html(tmp_path / "view.html")
    assert len(set(scanned)) <= 10  # of 40 KV heads


def test_the_site_leaves_out_words_about_controls_that_it_lacks():
    only = '<span class="notebook-only">Press **Run**.</span>'
    assert site_maker._markdown(f"{only} Pin.\n\n- {only}\n- Drag.") == site_maker._markdown(
        "Pin.\n\n- Drag."
    )


def test_the_site(page, example, tmp_path, monkeypatch):
    def opening_scene(trace, sources, state, *_):  # whole pages are slow, and are tested above
        return saved_view(trace, sources, state, [state["layer"]], [state["step"]])

    monkeypatch.setattr(scenes, "saved_view", opening_scene)
    (mine := tmp_path / "index.html").write_text("mine")
    assert (main(["site", str(tmp_path)]), mine.read_text()) == (1, "mine")
    site = tmp_path / "new/site"
    assert main(["site", str(site)]) == 0
    asked, live = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.set_viewport_size(PHONE)
    page.goto((site / "index.html").as_uri())
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        page.locator("a[rel=next]").click()
        page.wait_for_url(f"**/{notebook.stem}.html")
        links = page.locator("a[href]:not(.anchor-link)").evaluate_all(
            "all => all.map(x => x.getAttribute('href'))"
        )
        assert all((site / x).exists() for x in links if not x.startswith("https:"))
        assert "$" not in "".join(page.locator(".text_cell p").all_text_contents())
        assert page.locator("img").evaluate_all("all => all.every(x => x.naturalWidth)")
        live += [notebook.stem[:2]] * page.locator(".ffd").count()
        for chart in page.locator(".ffd-front-chart canvas, [data-lead=heads] .ffd-heads").all():
            chart.wait_for(timeout=10_000)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        assert page.locator(".aside").count() == notebook.read_text("utf-8").count('"live":')
        if notebook.stem == "01_tour":
            turn(page, 2)
            wait_for_view(page, example, "centered:2", 18, 7, 2)
    assert live == ["01", "04", "04", "06", "08"]
    assert all(url.startswith((site.as_uri(), "blob:", "data:")) for url in asked)
