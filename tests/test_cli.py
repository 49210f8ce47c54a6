import pytest
from support import ROOT, python

import ffd_lab as ffd
from ffd_lab._files import read_text
from ffd_lab.cli import main

TEXT = "Café crème\nnaïve\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_read_alike(tmp_path, encoding, newline):
    (path := tmp_path / "t").write_text(TEXT, encoding, newline=newline)
    assert read_text(path) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_unmarked_encoding_is_never_guessed(tmp_path, encoding):
    (path := tmp_path / "t").write_text(TEXT, encoding)
    with pytest.raises(ValueError, match="name its encoding"):
        read_text(path)
    assert read_text(path, encoding) == TEXT


def test_capture(tmp_path, real_model, capsys):
    (text := tmp_path / "my text.txt").write_text(TEXT * 3, "utf-16")
    output = tmp_path / "out.safetensors"
    options = ["-o", str(output), "--layers", "0", "29", "--steps", "2"]
    assert main(["capture", real_model[0].name_or_path, str(text), *options]) == 0
    assert "100%" in capsys.readouterr().err
    trace = ffd.traces.load(output)
    assert (trace.layers, len(trace.positions), trace.text()) == ((0, 29), 2, TEXT * 3)
    assert len(trace.info["revision"]) == 40


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("No such file", "capture m {0}/absent.txt -o {0}/out"),
        ("is empty", "capture m {0}/empty.txt -o {0}/out"),
        ("does not exist", "capture m {0}/text.txt -o {0}/absent/out"),
        ("overwrite the text", "capture m {0}/text.txt -o {0}/text.txt"),
        ("cannot load the model", "capture {0} {0}/text.txt -o {0}/out"),
        ("kept must be from 0 to 1", "bench --kept 5"),
        ("not a table", "bench -o {0}/text.txt"),
        ("not a table", "eval ruler m --summary {0}/text.txt"),
        ("delta", "bench --delta -1"),
        ("shape must be one of", "bench --shapes gpt"),
        ("no trace file", "bench --trace {0}/absent"),
        ("GB of memory", "bench --tokens 9999M"),
    ],
)
def test_mistakes_get_one_line(tmp_path, capsys, message, arguments):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "text.txt").write_text("words")
    assert main([word.format(tmp_path) for word in arguments.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_the_module_is_the_command():
    assert python("-m", "ffd_lab", "--version").stdout.strip() == ffd.__version__
    assert "lab.py test" in python(str(ROOT / "lab.py"), "--help").stdout
