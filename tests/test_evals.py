import json
import math
import re
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from support import ROOT
from tiny_models import prompt, tiny, torch

from ffd_lab import Config, evals
from ffd_lab.cli import main
from ffd_lab.evals import Sample, runner
from ffd_lab.evals.samples import METRICS, score

SETTINGS = {
    "all": Config.centered(math.inf, page_size=16, bits=4),
    "few": Config.centered(0, page_size=16, block_size=1),
}


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return real_model[1]


class Digits:
    """A tokenizer for the tiny models."""

    eos_token_id = None

    def decode(self, ids, **_):
        return " ".join(f"<{i}>" for i in ids)


def questions(count=3):
    return [
        Sample("t", i, prompt(60, seed=i)[0].tolist(), references=["never"], max_new_tokens=5)
        for i in range(count)
    ]


def write_lines(path, *records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize(
    ("metric", "prediction", "references", "expected"),
    [
        ("all_found", "It is ABC and 12.", ["abc", "12", "x9", "y"], 0.5),
        ("any_found", "in Paris", ["London", "paris"], 1),
        (
            "f1",
            "The cat sat, happily!",
            ["dog", "a cat sat down there"],
            2 * (2 / 3 * 2 / 4) / (2 / 3 + 2 / 4),
        ),
        ("f1", "the", ["the"], 0),
        (
            "rouge_l",
            "one two three four",
            ["one three five"],
            2 * (2 / 4 * 2 / 3) / (2 / 4 + 2 / 3),
        ),
        ("rouge_l", "", ["one"], 0),
        ("number", "7, or 17, or 7", ["Paragraph 7"], 2 / 3),
        ("edit", "\n```py\n# note\nx = 1\ny", ["x = 2"], 0.8),
        ("class", "Other location or City", ["Other location"], 0.5),
        ("class", "City", ["Other location"], 0),
    ],
)
def test_metrics_by_hand(metric, prediction, references, expected):
    sample = Sample(
        "t",
        0,
        [],
        references=references,
        metric=metric,
        classes=["location", "Other location", "City"],
    )
    assert score(sample, prediction) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("task", evals.RULER_TASKS[:11])
def test_ruler_samples_fill_the_length_and_can_be_solved_from_their_text(tokenizer, task):
    sample, other = evals.ruler(tokenizer, [task], samples=2)
    assert sample == evals.ruler(tokenizer, [task], samples=1)[0]
    assert (
        other.references
        != sample.references
        != evals.ruler(tokenizer, [task], samples=1, seed=1)[0].references
    )
    assert 4000 < len(sample.prompt) + sample.max_new_tokens <= 4096
    text = tokenizer.decode(sample.prompt)
    context, last = text.rsplit("<|im_end|>", 1)
    if task.startswith("niah"):
        keys = re.search(r"for (.*) (is|are)$", last)[1].split(", ")
        solution = [
            value for key in keys for value in re.findall(rf"for {key} is (\S+)\.", context)
        ]
        assert len(solution) == (4 if task in ("niah_multivalue", "niah_multiquery") else 1)
    elif task == "vt":
        solution = re.findall(r"hold (\d+)", last)
        for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", context):
            solution += [name] * (source in solution)
        solution = solution[1:]
    else:
        words = re.findall(
            r"\d+\. (\w+)" if task == "cwe" else r"\b[a-z]{6}\b", context.split("\n")[-2]
        )
        solution = [word for word, _ in Counter(words).most_common(10 if task == "cwe" else 3)]
    assert sorted(solution) == sorted(sample.references)


def test_the_needle_grid(tokenizer):
    for sample in evals.needle_grid(tokenizer, tokens=[1000, 3000], depths=[0, 0.5, 1], chat=False):
        text = tokenizer.decode(sample.prompt)
        assert text.index(sample.references[0]) / len(text) == pytest.approx(
            sample.columns["depth"], abs=0.07
        )
        assert sample.columns["length"] - 120 < len(sample.prompt) < sample.columns["length"]


@pytest.mark.parametrize("from_hub", [False, True])
def test_question_sets_and_essays(tokenizer, tmp_path, monkeypatch, from_hub):
    facts = [
        (f"Boat {i} is painted shade {i}.", f"What shade is boat {i}?", f"shade {i}")
        for i in range(30)
    ]
    parts = [
        {
            "context": c,
            "qas": [{"question": "?", "answers": []}, {"question": q, "answers": [{"text": a}]}],
        }
        for c, q, a in facts
    ]
    files = {
        "squad": {"data": [{"paragraphs": parts}]},
        "hotpotqa": [
            {"question": q, "answer": a, "context": [["Boats", [c]]]} for c, q, a in facts
        ],
        "essays": {"text": "An essay on herons. " * 9},
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    where = {name: "hub" if from_hub else tmp_path / f"{name}.json" for name in files}
    pd.DataFrame(
        {"title": "t", "context": c, "question": q, "answers": {"text": [a]}} for c, q, a in facts
    ).to_parquet(tmp_path / "rajpurkar")
    pd.DataFrame(
        {"question": q, "answer": a, "context": {"title": ["Boats"], "sentences": [[c]]}}
        for c, q, a in facts
    ).to_parquet(tmp_path / "hotpotqa")
    pd.DataFrame([files["essays"]]).to_csv(tmp_path / "sgoel9")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda name, *_, **__: tmp_path / name.split("/")[0]
    )
    *answered, needle = evals.ruler(
        tokenizer, ["qa_1", "qa_2", "niah_single_2"], tokens=400, samples=2, **where
    )[3:]
    for sample in answered:
        text = tokenizer.decode(sample.prompt)
        assert (sample.references, sample.metric) == (["shade 1"], "any_found")
        assert facts[1][0] in text
        assert facts[1][1] in text
        assert text.count("Document") > 10
    assert tokenizer.decode(needle.prompt).count("herons") > 20


def test_a_failed_download_names_its_cause(tokenizer, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(ValueError, match=r"cannot download.*squad_v2: .*no route"):
        evals.ruler(tokenizer, ["qa_1"])
    with pytest.raises(ValueError, match=r"cannot download data.zip"):
        evals.longbench(tokenizer, tokens=1000)


def test_files_that_ruler_wrote(tokenizer, tmp_path):
    line = {
        "index": 731,
        "input": "Text.",
        "outputs": ["42"],
        "length": 9,
        "answer_prefix": " It is",
    }
    write_lines(
        tmp_path / "vt/validation.jsonl", line, {"input": "Older files.", "outputs": ["a", "b"]}
    )
    new, old = evals.ruler_files(tokenizer, tmp_path)
    assert (tokenizer.decode(new.prompt), new.references, new.max_new_tokens) == (
        "Text. It is",
        ["42"],
        30,
    )
    assert (old.index, old.references) == (1, ["a", "b"])
    for bad in ({"outputs": "42"}, {"outputs": [""]}, {"outputs": [None]}, {"input": "\ud83d"}):
        write_lines(tmp_path / "fwe.jsonl", line, line | bad)
        with pytest.raises(ValueError, match=rf"fwe.jsonl, line 2: '{next(iter(bad))}'"):
            evals.ruler_files(tokenizer, tmp_path)


def test_longbench(tokenizer, tmp_path, monkeypatch):
    line = {
        "input": "Why {x}?",
        "context": "Start {input}. " + "Middle. " * 900 + "End.",
        "answers": ["City"],
        "all_classes": ["City"],
    }
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for task in evals.LONGBENCH_TASKS:
            write_lines(tmp_path / f"{task}.jsonl", line, line)
            archive.write(tmp_path / f"{task}.jsonl", f"data/{task}.jsonl")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "data.zip")
    samples = evals.longbench(tokenizer, tokens=800, folder=tmp_path, samples=1)
    assert samples == evals.longbench(tokenizer, tokens=800, samples=1)
    assert len(samples) == 16
    for sample in samples:
        text = tokenizer.decode(sample.prompt)
        assert len(sample.prompt) + sample.max_new_tokens == 800
        assert "Start {input}." in text
        assert "End." in text
        few_shot = sample.task in ("trec", "triviaqa", "samsum")
        assert sample.first_line_only == few_shot
        assert ("<|im_start|>" in text) != (few_shot or sample.metric == "edit")

    (prompts := tmp_path / "p.json").write_text(json.dumps({"lcc": "Official {input} {context}"}))
    official = evals.longbench(tokenizer, ["lcc"], tokens=9000, folder=tmp_path, prompts=prompts)[0]
    assert tokenizer.decode(official.prompt) == f"Official Why {{x}}? {line['context']}"
    (tmp_path / "lcc.jsonl").write_text(json.dumps(line) + '\n\n{"input": ')
    with pytest.raises(ValueError, match=r"lcc.jsonl, line 3, is not valid JSON"):
        evals.longbench(tokenizer, ["lcc"], tokens=800, folder=tmp_path)


def test_fidelity_against_the_stock_models_own_loss():
    model, ids = tiny("llama"), prompt(90)
    sample = Sample("text", 0, ids[0, :70].tolist(), continuation=ids[0, 70:].tolist())
    dense, everything, few = evals.summary(
        evals.run(model, Digits(), [sample], SETTINGS, progress=False)
    ).itertuples()
    with torch.no_grad():
        loss = model(ids, labels=ids.masked_fill(torch.arange(90) < 70, -100)).loss
    assert dense.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)
    assert (dense.kl, dense.top1, dense.steps) == (0, 1, 20)
    assert 0 < everything.kl < 1e-4 < 0.01 < few.kl
    assert few.difference == pytest.approx(math.log(few.perplexity / dense.perplexity))
    assert few.kept < everything.kept == 1


def test_answers_are_greedy_and_even_the_first_token_is_sparse():
    model, passes = tiny("llama"), []
    model.register_forward_pre_hook(
        lambda _, a, k: passes.append(k["input_ids"].shape[1]), with_kwargs=True
    )
    table = evals.run(model, Digits(), questions(8), SETTINGS, progress=False)
    assert Counter(passes) == {59: 8, 1: 8 * 3 * 5}  # one prefill for each sample
    answers = table.pivot(index="sample", columns="setting", values="prediction")
    stock = model.generate(prompt(60), max_new_tokens=5, do_sample=False)[0, 60:]
    assert answers.dense[0] == answers["all"][0] == Digits().decode(stock.tolist())
    assert (answers.few.str.split().str[0] != answers.dense.str.split().str[0]).any()


def test_an_interrupted_run_resumes_with_nothing_lost_or_doubled(tmp_path, monkeypatch):
    model, path, rows, ran = tiny("llama"), tmp_path / "r.jsonl", runner._rows, []

    def run(samples, settings=SETTINGS, model=model):
        return evals.run(model, Digits(), samples, settings, output=path, progress=False)

    def interrupted(*arguments):
        ran.append(arguments[2].index)
        if len(ran) == 3:
            raise KeyboardInterrupt
        return rows(*arguments)

    expected = evals.run(model, Digits(), questions(4), SETTINGS, progress=False)
    monkeypatch.setattr(runner, "_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(questions(4))
    with path.open("a") as file:
        file.write('{"task": "t", "sam')  # as a kill would leave it
    assert len(evals.load(path)) == 2 * 3
    pd.testing.assert_frame_equal(run(questions(4)), expected)
    pd.testing.assert_frame_equal(evals.load(path), expected)
    assert ran == [0, 1, 2, 0, 2, 3]  # a resume begins by checking one stored sample

    kept = path.read_bytes()
    for message, arguments in {
        "other settings": (questions(), {"all": Config()}),
        "other weights": (questions(), SETTINGS, tiny("llama", initializer_range=0.1)),
        "another sample 0": ([Sample("t", 0, [5, 6], continuation=[7])],),
        "sample 9 of t.*past the model's window": ([Sample("t", 9, [5] * 1024, continuation=[7])],),
        "two of sample 0": (questions(1) * 2,),
    }.items():
        with pytest.raises(ValueError, match=message):
            run(*arguments)
    assert path.read_bytes() == kept


def test_results_of_version_1_open_whole(tmp_path):
    table = evals.load(path := ROOT / "tests/data/results_v1.jsonl")
    assert table.counting.tolist() == ["all", "earlier"]
    assert table[
        ["task", "sample", "tokens", "setting", "score", "prediction", "kept", "model"]
    ].to_numpy().tolist() == [
        ["vt", 0, 9, "dense", 1.0, "é", 1.0, "m"],
        ["vt", 0, 9, "centered:5", 0.5, "b", 0.25, "m"],
    ]
    (newer := tmp_path / "r").write_text(path.read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(ValueError, match="format version 3"):
        evals.load(newer)


def test_paired_intervals_by_hand():
    scores = {"dense": [1, 1, 1, 0, 1], "worse": [1, 0, 1, 0, 0.5], "same": [1, 1, 1, 0, 1]}
    rows = [
        {"task": "a", "setting": name, "sample": i, "score": x}
        for name, xs in scores.items()
        for i, x in enumerate(xs)
    ]
    rows.append({"task": "hard", "setting": "dense", "sample": 0, "score": 0.1})
    dense, worse, same, hard = evals.summary(
        pd.DataFrame(rows).assign(kept=1, traffic=1)
    ).itertuples()
    reach = 2.7764 * np.std([0, -1, 0, 0, -0.5], ddof=1) / 5**0.5
    assert (worse.samples, worse.difference) == (5, -0.3)
    assert (worse.low, worse.high) == pytest.approx((-0.3 - reach, -0.3 + reach), abs=1e-4)
    assert (1 - same.high) ** 5 == pytest.approx(0.05)  # five ties do not prove equality
    assert (dense.dense_fails, hard.dense_fails) == (False, True)


def test_the_commands(real_model, tmp_path, capsys):
    name, text = real_model[0].name_or_path, str(ROOT / "ffd_lab/traces/data/example.txt")
    files = ["-o", str(tmp_path / "r.jsonl"), "--summary", str(tmp_path / "s.csv")]
    assert main(["eval", "needles", name, "--tokens", "400", "--depths", "0.3", *files]) == 0
    assert evals.load(tmp_path / "r.jsonl").score.tolist() == [1, 1]
    assert main(["eval", "fidelity", name, text, "--tokens", "300", "--steps", "3"]) == 0
    assert (
        main(
            [
                "bench-generate",
                name,
                text,
                "--tokens",
                "300",
                "--new-tokens",
                "3",
                "--rounds",
                "1",
                "--calibration",
                str(ROOT / "figures/data/smol-135m_lean.json"),
            ]
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert "perplexity" in printed
    assert "preallocated" in printed
    for message, arguments in {
        "task must be one of": ["ruler", name, "--tasks", "niah"],
        "PRESET:DELTA": ["ruler", name, "--settings", "centered"],
        "too few": ["ruler", name, "--tokens", "100"],
        "past the model's window": [
            "ruler",
            name,
            "--tokens",
            "9K",
            "--tasks",
            "vt",
            "--samples",
            "1",
        ],
        "tokens + steps": ["fidelity", name, text],
        "no narrativeqa.jsonl": ["longbench", name, "--folder", str(tmp_path)],
    }.items():
        assert main(["eval", *arguments]) == 1
        assert message in capsys.readouterr().err


def test_code_is_scored_as_longbench_does_by_default():
    # difflib takes the longest run first, "ab", and so misses the three letters c, d and e.
    assert METRICS["edit"]("abxcxdxe", "cydyeyab") == 2 * 2 / 16


def test_rulers_files_get_the_chat_template_once(tokenizer, tmp_path):
    wrapped = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello?"}], tokenize=False, add_generation_prompt=True
    )
    bare = {"input": "Hello?", "answer_prefix": " It is", "outputs": ["x"]}
    write_lines(tmp_path / "vt.jsonl", bare, {"input": wrapped + "It is", "outputs": ["x"]})
    prompts = [
        tokenizer.decode(x.prompt) for x in evals.ruler_files(tokenizer, tmp_path, chat=True)
    ]
    assert prompts == [wrapped + "It is"] * 2
    assert tokenizer.decode(evals.ruler_files(tokenizer, tmp_path)[0].prompt) == "Hello? It is"


def test_the_commands_share_a_prefill(real_model, tmp_path, capsys):
    name, text = real_model[0].name_or_path, str(ROOT / "ffd_lab/traces/data/example.txt")
    stored = ["--prefill", str(tmp_path / "text.prefill")]
    trace = ["-o", str(tmp_path / "text.safetensors")]
    assert main(["capture", name, text, "--max-tokens", "400", *stored, *trace]) == 0
    assert main(["eval", "fidelity", name, text, "--tokens", "300", "--steps", "8", *stored]) == 0
    sizes = ["--tokens", "300", "--new-tokens", "4", "--rounds", "1"]
    assert main(["bench-generate", name, text, *sizes, *stored]) == 0
    asking = ["eval", "haystack", name, text, "--tokens=400", "--samples=1", "--tasks=single"]
    assert (main([*asking, *stored]), "another text" in capsys.readouterr().err) == (1, True)
    assert (main(asking), "single" in capsys.readouterr().out) == (0, True)
