"""A command's inputs, variables and subject, what a rule delivers, and how its tables are paired."""

import pytest
from projects import shape, shell

from ipubuild import BuildError


def build(folder, rule, files=()):
    folder.write({"rules/t.toml": rule, **dict(files)})
    return folder.build()


def test_an_optional_input_may_come_and_go(folder):
    rule = shell("s", "cat *.cfg .own/x >o; true", optional=["*.cfg", ".own/x"], outputs=["o"])
    assert build(folder, rule) and folder.read("build/t/o") == ""
    assert build(folder, rule, {"a.cfg": "a", ".own/x": "x"}) and folder.read("build/t/o") == "ax"


def test_excluded_files_are_neither_given_nor_read_nor_missed(folder, capfd):
    names = ["src/a.c", "src/a.md", "src/deep/b.md", "src/deep/b.c", "src/x/out/.c", "src/out.c"]
    names += ["src/.md", "src/.own/c.md"]
    exclude = ["**/*.md", "src/*/out"]
    rule = shell(
        "s", "cat src/a.md; find src -type f | sort >o", inputs=["src"], exclude=exclude, outputs=["o"]
    )
    folder.write(dict.fromkeys(names, ""))
    (folder.root / "src/x/out/dangling").symlink_to("nowhere")
    build(folder, rule)
    assert folder.read("build/t/o").split() == ["src/a.c", "src/deep/b.c", "src/out.c"]
    assert not build(folder, rule, {"src/new.md": "", "src/x/out/new": ""}) and not capfd.readouterr().err


def test_passed_and_fixed_variables_go_together(folder, monkeypatch):
    rule = '[variables]\nmode = "release"\n' + shell("s", "echo $CC $MODE >o", outputs=["o"])
    for compiler in "gcc", "clang":
        monkeypatch.setenv("CC", compiler)
        build(folder, rule + 'env = ["CC", { MODE = "{mode}" }]')
        assert folder.read("build/t/o") == f"{compiler} release\n"


@pytest.mark.parametrize(
    "script, settings, words",
    [
        ("echo {levle}", "", r"\{levle\}.*Did you mean \{level\}"),
        ("echo {LEVEL}", "", r"Did you mean \{level\}"),
        ("", 'inputs = ["{leve}"]', r"Did you mean \{level\}"),
        ("echo {stme}", 'foreach = "*.py"', r"Did you mean \{stem\}"),
        ("", 'env = { A = "{sdks}" }\ntools = { sdk = "/usr" }', r"Did you mean \{sdk\}"),
        ("", 'env = ["A", { A = "1" }]', "env has A twice"),
        ("", "env = [{ A = 1 }]", "env must be"),
        ("echo {lveel}", "", r"Did you mean \{level\}"),
        ("", 'env = ["A=1"]', "cannot name a variable"),
        ("cat dodo.py", 'optional = ["*.py"]\nexclude = ["dodo.py"]', "but exclude leaves it out"),
        ("", 'env = "A"', "env must be"),
        ("", 'tools = { "a b" = "/usr" }', "a name of letters"),
        ("", 'subject = ["a"]', 'pool = "verdict"'),
        ("", 'exclude = ["../a"]', "must be relative"),
        ("", 'inputs = ["*.py"]\nexclude = ["dodo.py"]', "apart from what is excluded"),
        ("", 'deliver = ["p"]', "none of its outputs"),
        ("", 'deliver = "o"', "true, false or a list"),
    ],
)
def test_a_bad_setting_gets_its_cause(folder, script, settings, words):
    with pytest.raises(BuildError, match=words):
        build(folder, '[variables]\nlevel = "2"\n' + shell("s", script, outputs=["o"]) + settings)


def test_braces_that_are_like_no_name_or_doubled_stay(folder):
    script = "echo '{print} {{levels}} ${levels} {{print}}' >o"
    build(folder, '[variables]\nlevel = "2"\n' + shell("s", script, outputs=["o"]))
    assert folder.read("build/t/o") == "{print} {levels} ${levels} {{print}}\n"


@pytest.mark.parametrize(
    "deliver, names",
    [(True, "a d d/x d/y o"), (["a"], "a o"), (["d"], "d d/x d/y o"), (["d/x"], "d d/x o"), (False, "o")],
)
def test_a_needed_output_can_be_delivered(folder, deliver, names):
    rule = shell("first", "mkdir d; touch a d/x d/y", outputs=["a", "d"], deliver=deliver)
    build(folder, rule + shell("s", "cp a o", needs=["first"], outputs=["o"]))
    assert sorted(shape(folder.root / "build/t")) == names.split()


PACKAGES = shell("package", "grep -v bad {file} >{stem}.pkg", foreach="*.model", outputs=["{stem}.pkg"])


def test_a_paired_stage_has_and_waits_for_only_its_own_partner(folder):
    rule = PACKAGES + shell(
        "card", "ls *.pkg", foreach="*.model", needs=["package"], pool="verdict", trace=False
    )
    build(folder, rule, {"a.model": "a", "b.model": "b"})
    assert build(folder, rule, {"c.model": "c"}) == {"package/c.model", "card/c.model"}
    folder.write({"a.model": "bad", "b.model": "B"})
    assert "t/card/b.model: passed\nb.pkg\n" in folder.doit("t/card/b.model")


@pytest.mark.parametrize(
    "settings", [{"foreach": "a.*"}, {"run": ["sh", "-c", "cat *.pkg >{stem}.o", "{package}"]}]
)
def test_other_globs_or_a_placeholder_ask_for_all(folder, settings):
    settings = {"foreach": "*.model", "needs": ["package"], "outputs": ["{stem}.o"]} | settings
    build(folder, PACKAGES + shell("s", "cat *.pkg >{stem}.o", **settings), {"a.model": "a", "b.model": "b"})
    assert folder.read("build/t/a.o") == "a\nb\n"


@pytest.fixture(params=[True, False], ids=["traced", "untraced"])
def judged(folder, request):
    script = "cp model real; ln -s real a.pkg; cp source runner"
    rule = shell("make", script, inputs=["model", "source"], outputs=["a.pkg", "real", "runner"])
    settings = {"needs": ["make"], "pool": "verdict", "subject": ["*.pkg"], "trace": request.param}
    files = {"model": "1", "source": "cat a.pkg", "judge": "#!/bin/sh\nsh runner"}
    folder.write({"rules/t.toml": rule + shell("card", "", run=["./judge"], **settings), **files})
    (folder.root / "judge").chmod(0o755)
    return folder


def test_a_verdict_is_keyed_on_its_subject_and_its_program_alone(judged):
    def ran(files):
        judged.write(files)
        return "card" in judged.build()

    assert ran({})
    assert not ran({"source": "cat a.pkg # tidied"})
    assert ran({"model": "2"})
    assert ran({"judge": "#!/bin/sh\nsh -e runner"})


def test_a_verdict_names_its_harness_to_the_team(judged, tmp_path):
    remote = {"IPUBUILD_REMOTE": str(tmp_path / "remote")}
    judged.write({"source": "false"})
    judged.doit("build:t", status=1, **remote)
    shown = judged.doit("cache:show", "entry=t/make").split("  runner: 5 bytes ")[1].split()[0]
    judged.write({"source": "true"})
    said = judged.doit("build:t", status=1, IPUBUILD_CACHE_DIR=str(tmp_path / "store"), **remote)
    assert "Its harness (runner) is not in its key" in said
    said = judged.doit("cache:show", "entry=t/card", IPUBUILD_CACHE_DIR=str(tmp_path / "store"), **remote)
    assert f"harness\n  runner: {shown}" in said


@pytest.mark.parametrize("run", [["sh", "judge"], ["timeout", "60", "./judge"]])
def test_a_script_behind_a_launcher_is_its_program_too(judged, run):
    text = judged.read("rules/t.toml").replace('["./judge"]', f'{run}\ninputs = ["judge"]')
    judged.write({"rules/t.toml": text})
    judged.build()
    judged.write({"judge": "#!/bin/sh\nexit 1"})
    judged.doit("build:t", status=1)


def test_verdicts_on_one_subject_with_other_inputs_stand_apart(folder):
    rule = shell("s", "! grep bad *.in", foreach="*.in", inputs=["p"], subject=["p"], pool="verdict")
    folder.write({"rules/t.toml": rule, "p": "", "a.in": "good", "b.in": "bad"})
    folder.doit("t/s/a.in")
    folder.doit("t/s/b.in", status=1)


def test_a_subject_must_match_something(judged):
    judged.write({"rules/t.toml": judged.read("rules/t.toml").replace("*.pkg", "*.package")})
    with pytest.raises(BuildError, match=r"subject \*.package matches none"):
        judged.build()
