"""Any script, any model state and any form of a conversation, by every way into a model."""

import json
import re

import numpy as np
import pytest
from tiny_models import prompt, tiny, torch, transformers

import ffd_lab as ffd
from ffd_lab import evals
from ffd_lab.cli import main
from ffd_lab.evals.samples import METRICS
from ffd_lab.hf import characters, models, text

tokenizers = pytest.importorskip("tokenizers")

SENTENCES = {
    "Chinese": "第{}天，村口的老磨坊还是没有开工。孩子们说：“去河边数石头吧！”",
    "unpunctuated": "子曰學而時習之不亦說乎{}有朋自遠方來",
    "Japanese": "{}日目、村の水車はまだ動かない。子どもたちは川で石を数えた。",
    "Thai": "วันที่{}โรงสีเก่าที่ปากหมู่บ้านยังไม่เปิด เด็กๆนับก้อนหินริมแม่น้ำ ",
    "Hindi": "दिन {} को गाँव की पुरानी चक्की फिर भी नहीं चली। बच्चे नदी पर पत्थर गिनते रहे। ",
    "Arabic": "في اليوم {} لم تعمل الطاحونة القديمة، فهل عدّ الأطفال الحجارة؟ ",
    "one long word": "ACGTTGCA{}",
    "emoji": "👩‍👩‍👧{}🦭",
}
BOOKS = {name: "".join(map(line.format, range(900))) for name, line in SENTENCES.items()}
BOOKS["uneven"] = "Go. " * 150 + ("many long words " * 15 + "end. ") * 60
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "渡船中午开。" * 6},
    {"role": "assistant", "content": "Noted."},
    {"role": "user", "content": "When does the ferry leave? " * 4},
]
TURN_TEMPLATE = "{% for m in messages %}<t>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
TURN_TEMPLATE += "{% if add_generation_prompt %}<t>assistant:{% endif %}"
START = 256
QUIET = {"progress": False}
SMALL_PAGES = ffd.Config.centered(4, page_size=16)


def byte_tokenizer(around="<s> $A", template="{{ bos_token }}" + TURN_TEMPLATE):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", "<t>"])
    special = [("<s>", START), ("</s>", START + 1)]
    inner.post_processor = tokenizers.processors.TemplateProcessing(around, special_tokens=special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def fallback_tokenizer():
    """As Llama 2's: one bad byte spoils the whole run of bytes that it is in."""
    pieces = {f"<0x{i:02X}>": i for i in range(256)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


class Straddling:
    """Its tokens of three bytes never end where a character does."""

    def __init__(self, words):
        data = words.encode()
        self.pieces = [data[:1], *(data[i : i + 3] for i in range(1, len(data), 3))]

    def decode(self, ids, **_):
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace")


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def model():
    return tiny("llama", vocab_size=259)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("script", BOOKS)
def test_samples_have_their_length_and_depth_in_any_script(tokenizer, script, tmp_path):
    book = BOOKS[script]
    (path := tmp_path / "book.txt").write_text(book, "utf-8")
    for sample in evals.needle_grid(tokenizer, tokens=[3000], depths=[0, 0.3, 1], essays=path):
        assert 0.94 * 3000 < len(sample.prompt) <= 3000 - sample.max_new_tokens
        hay = tokenizer.decode(sample.prompt).split("\n")[1]
        before, after = re.split(rf"A secret number for \S+ is {sample.references[0]}\.", hay)
        depth = len(before.encode()) / len((before + after).encode())  # a token is a byte
        assert depth == pytest.approx(sample.columns["depth"], abs=0.05)
        assert "".join(book.split()).startswith("".join((before + after).split()))
    (question,) = evals.haystack(tokenizer, book, ["multiquery"], tokens=4096, samples=1)
    assert 0.94 * 4096 < len(question.prompt) + question.max_new_tokens <= 4096
    (task,) = evals.ruler(tokenizer, ["niah_single_2"], tokens=2000, samples=1, essays=path)
    assert 0.94 * 2000 < len(task.prompt) + task.max_new_tokens <= 2000


@pytest.mark.parametrize(("script", "ends"), [("Chinese", "。”"), ("Hindi", "।"), ("Thai", "ดำ")])
def test_facts_stand_between_sentences(tokenizer, script, ends):
    (sample,) = evals.haystack(tokenizer, BOOKS[script], ["majority"], tokens=8192, samples=1)
    before = re.findall(r"(.) A voter", tokenizer.decode(sample.prompt))
    assert set(before) - {"."} <= set(ends)
    assert len(before) - before.count(".") >= 7


def test_a_sample_that_cannot_be_filled_says_so(tokenizer, tmp_path):
    pages = [{"question": "Q?", "answer": "x", "context": [["T", ["word " * 150]]]}]
    (path := tmp_path / "hotpot.json").write_text(json.dumps(pages))
    with pytest.warns(UserWarning, match=r"qa_2 has only 878 of 1,468 tokens"):
        evals.ruler(tokenizer, ["qa_2"], tokens=1500, samples=1, hotpotqa=path)


@pytest.mark.parametrize("script", ["Chinese", "Thai", "Arabic", "emoji"])
@pytest.mark.parametrize("make", [byte_tokenizer, fallback_tokenizer])
def test_no_cut_shows_part_of_a_character(model, script, make):
    tokenizer, words = make(), BOOKS[script][:40]
    ids = text.plain_ids(tokenizer, words)
    assert "".join(characters.token_texts(tokenizer, ids)) == words
    for cut in range(20, 24):
        whole = words.encode()[:cut].decode(errors="ignore")
        assert characters.whole_characters(tokenizer, ids[:cut]) == whole
        answer = characters.answer_texts(tokenizer, ids[:cut], ids[cut:])
        assert "".join(answer) == words[len(whole) :]
        trace = ffd.hf.capture(model, ids[:cut], tokenizer=tokenizer, **QUIET)
        assert trace.text() == whole


def test_tokens_that_straddle_characters():
    words = "村口的老磨坊还是没有开工孩子们在河边数石头"
    tokenizer = Straddling(words)
    assert characters.token_texts(tokenizer, list(range(len(tokenizer.pieces)))) == ["", *words]


def test_a_text_that_is_cut_for_the_template_has_whole_characters(model, tokenizer):
    for most in range(60, 63):
        options = {"tokenizer": tokenizer, "chat": True, "max_tokens": most}
        shown = ffd.hf.capture(model, BOOKS["Chinese"][:90], **options, **QUIET).text()
        assert BOOKS["Chinese"].startswith(re.search("user:(.+)</s>", shown)[1])


def test_longbench_cuts_its_middle_between_characters(tokenizer, tmp_path):
    line = {"input": "", "context": BOOKS["Chinese"][:900], "answers": ["x"]}
    (tmp_path / "gov_report.jsonl").write_text(json.dumps(line))
    for tokens in (1000, 1002, 1004):
        (sample,) = evals.longbench(tokenizer, ["gov_report"], tokens=tokens, folder=tmp_path)
        assert "\ufffd" not in tokenizer.decode(sample.prompt)
        assert tokens - 6 <= len(sample.prompt) + sample.max_new_tokens <= tokens


def test_answers_without_spaces_are_scored_by_their_letters():
    f1 = 2 * (2 / 4 * 2 / 3) / (2 / 4 + 2 / 3)
    assert METRICS["f1"]("是在北京。", "北京市") == pytest.approx(f1)
    assert METRICS["rouge_l"]("是在北京。", "北京市") == pytest.approx(f1, abs=1e-6)
    assert METRICS["first_word"]("red。因为", "red") == 1


class Read(Exception):
    pass


def read_by(way, model, tokenizer, given):
    """The ids of the model's first pass over a text, by this way in."""

    def stop(_, ids):
        raise Read(ids[0][0].tolist())

    ffd.hf.capture(model, [5, 6], steps=1, **QUIET)  # so that the model has been examined
    with model.get_input_embeddings().register_forward_pre_hook(stop), pytest.raises(Read) as read:
        WAYS[way](model, tokenizer, given)
    return read.value.args[0]


def evaluate(model, tokenizer, samples):
    return evals.run(model, tokenizer, samples, [SMALL_PAGES], **QUIET).kl


def generate(model, tokenizer, given):
    ids = torch.tensor([text.text_ids(tokenizer, given)])
    with ffd.hf.enable(model, SMALL_PAGES):
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(input_ids=ids, do_sample=False, **options).logits[1]


def calibrate(model, tokenizer, given):
    options = {"config": SMALL_PAGES, "held_out": "Other words. " * 16, "steps": 1, "jobs": 1}
    found = ffd.calibrate(model, given, tokenizer=tokenizer, error=0.2, **options, **QUIET)
    return found.info["held_out"]["error"]


def benchmark(model, tokenizer, given):
    sizes = {"tokens": 200, "new_tokens": 2, "rounds": 1, "config": SMALL_PAGES}
    return ffd.bench.generation(model, tokenizer, given, **sizes, **QUIET).kl


def explore(model, tokenizer, given):
    explorer = ffd.widgets.explore_generation(given, model, tokenizer, method=SMALL_PAGES, tokens=2)
    return explorer.table().probability


WAYS = {
    "capture": lambda m, t, x: ffd.hf.capture(m, x, tokenizer=t, **QUIET).layer(1).k,
    "fidelity": lambda m, t, x: evaluate(m, t, evals.fidelity(t, x, tokens=200, steps=4)),
    "free answers": lambda m, t, x: evaluate(m, t, evals.free_answers(t, x, steps=2)),
    "calibrate": calibrate,
    "benchmark": benchmark,
    "explorer": explore,
    "enable": generate,
}


@pytest.mark.parametrize("way", sorted(WAYS.keys() - {"enable"}))
def test_a_conversation_is_read_as_its_template_has_it(model, tokenizer, way):
    options = {"add_generation_prompt": True}
    truth = tokenizer.apply_chat_template(TURNS, return_dict=True, **options)["input_ids"]
    for given in (TURNS, tokenizer.apply_chat_template(TURNS, tokenize=False, **options)):
        ids = read_by(way, model, tokenizer, given)
        assert len(ids) > 100
        assert ids == truth[: len(ids)]


@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>", "$A </s>"])
@pytest.mark.parametrize("first", ["", "{{ bos_token }}"])
def test_start_tokens_come_once_and_end_tokens_never(model, around, first):
    tokenizer = byte_tokenizer(around, first + TURN_TEMPLATE)
    start = [START] if "<s>" in around else []
    letters = tokenizer.encode("Hi", add_special_tokens=False)
    assert text.text_ids(tokenizer, "Hi") == start + letters
    assert text.text_ids(tokenizer, "<s>Hi") == [START, *letters]
    question = [{"role": "user", "content": "Hi"}]
    for turns in (question, TURNS, TURNS[:3]):
        options = {"add_generation_prompt": turns[-1]["role"] == "user"}
        truth = tokenizer.apply_chat_template(turns, return_dict=True, **options)["input_ids"]
        written = tokenizer.apply_chat_template(turns, tokenize=False, **options)
        for given, chat in np.ndindex(2, 2):
            assert text.token_ids(model, (turns, written)[given], tokenizer, chat=chat) == truth


@pytest.mark.parametrize("way", WAYS)
def test_dropout_is_off_by_every_way_in_and_on_again_afterwards(tokenizer, way):
    peft = pytest.importorskip("peft")
    options = {"lora_dropout": 0.5, "target_modules": ["v_proj"], "init_lora_weights": False}
    base = tiny("llama", vocab_size=259, attention_dropout=0.5)
    model = peft.get_peft_model(base, peft.LoraConfig(**options)).train()
    model.get_output_embeddings().eval()
    modes = [module.training for module in model.modules()]
    found = WAYS[way](model, tokenizer, TURNS)
    assert [module.training for module in model.modules()] == modes
    np.testing.assert_array_equal(found, WAYS[way](model.eval(), tokenizer, TURNS))


def test_a_conversation_is_halved_before_a_question():
    assert text.halves(TURNS) == (TURNS[:3], [TURNS[0], TURNS[3]])
    with pytest.raises(ValueError, match="give held_out"):
        text.halves(TURNS[:3])


def test_turns_that_cannot_be_read_are_named(model, tokenizer):
    strict = byte_tokenizer(template="{{ raise_exception('roles must alternate') }}")
    for own, turns, words in (
        (tokenizer, [TURNS[1], {"from": "gpt", "value": "Hi"}], "turn 2 of text must be"),
        (tokenizer, [{"role": "user", "content": [{"image": "a.png"}]}], "turn 1 of text must be"),
        (strict, TURNS, "template refuses these turns: roles must alternate"),
        (byte_tokenizer(template=None), TURNS, "no chat template"),
    ):
        with pytest.raises(ValueError, match=words):
            ffd.hf.capture(model, turns, tokenizer=own)
    assert text.text_ids(strict, "Hi") == text.text_ids(tokenizer, "Hi")


def test_conversations_as_programs_save_them(tokenizer):
    parts = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in TURNS]
    for given in (parts, {"messages": TURNS}):
        assert text.text_ids(tokenizer, given) == text.text_ids(tokenizer, TURNS)
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    assert tokenizer.decode(text.text_ids(tokenizer, [call])) == "<s><t>assistant:</s>"


def test_likely_slips_give_a_warning(model, tokenizer):
    for given, most, words in (
        ([{"role": "User", "content": "Hello there"}], None, "turn 1 of text has the role 'User'"),
        (TURNS, 50, r"cuts off the last \d+ tokens of the conversation"),
        (__file__, None, "the name of a file"),
    ):
        with pytest.warns(UserWarning, match=words):
            ffd.hf.capture(model, given, tokenizer=tokenizer, max_tokens=most, **QUIET)


def test_the_folder_of_an_adapter_takes_its_tokenizer_from_the_base(tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    tiny("llama", vocab_size=259).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora)
    model.save_pretrained(folder := tmp_path / "adapter")
    truth = WAYS["capture"](model, tokenizer, TURNS)
    np.testing.assert_array_equal(WAYS["capture"](folder, None, TURNS), truth)
    assert models.window_of(str(folder)) == 1024


def test_the_commands_take_a_conversation(model, tokenizer, tmp_path, capsys):
    model.save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)
    path, trace = tmp_path / "chat.json", tmp_path / "chat.safetensors"
    command = ["capture", str(folder), str(path), "--turns", "-o", str(trace)]
    for content, encoding in ((TURNS, "utf-8"), ({"messages": TURNS}, "utf-16")):
        path.write_text(json.dumps(content, ensure_ascii=False), encoding)
        assert main(command) == 0
        assert list(ffd.traces.load(trace).token_ids) == text.text_ids(tokenizer, TURNS)
    assert main([x for x in command if x != "--turns"]) == 0
    assert "add --turns" in capsys.readouterr().err
    for content, words in (("Hello", "not one conversation"), ('{"a": 1}', "list of turns")):
        path.write_text(content)
        assert main(command) == 1
        assert words in capsys.readouterr().err


def test_a_text_that_outgrows_a_window_as_long_as_the_models():
    model = tiny("mistral", max_position_embeddings=64, sliding_window=64)
    with ffd.hf.enable(model, SMALL_PAGES) as run:
        model.generate(prompt(60), max_new_tokens=5)
        assert run.table().tokens.max() == 64
        with pytest.raises(ValueError, match="outgrown the model's window of 64"):
            model.generate(prompt(60), max_new_tokens=6)
