import json

import pytest

from robust_clip.cli.main import COMMANDS, dispatch


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_one_commands_flags_only(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        dispatch([name, "--help"])
    text = capsys.readouterr().out
    assert "--workdir" in text and "logtostderr" not in text
    assert ("--noise_rate" in text) == (name in ("train", "sweep"))
    assert ("--output" in text) == (name in ("predict", "clean", "export"))


def test_a_mistake_is_one_line_and_a_non_zero_exit(python, tmp_path):
    output = python.run(
        "-m", "robust_clip", "train", "--dataset=absent.csv", f"--workdir={tmp_path}", code=2
    )
    assert output.startswith("Error: --dataset=absent.csv") and output.count("\n") == 1


def test_later_flags_override_a_flag_file(command, blobs, tmp_path):
    (tmp_path / "a.flags").write_text(
        "# A comment\n--hidden=3\n--clip=cl\r\n--epochs=9\n--noaugment\n"
    )
    output = command(
        "train",
        f"--flagfile={tmp_path}/a.flags",
        epochs=2,
        alpha=0.1,
        dataset=blobs(),
        workdir=tmp_path,
    )
    config = json.loads((tmp_path / "config.json").read_text())["config"]
    assert (config["hidden"], config["epochs"], config["augment"]) == ([3], 2, False)
    assert "--alpha has no effect with --loss=ce" in output
