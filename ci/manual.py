"""Runs the manual's examples, and checks its links.

python ci/manual.py [PAGE ...]

Each page gets a new project from `ipubuild init`, and its fenced blocks are taken in order:
- Python, TOML and JSON must parse.
- A block is saved in the project if its first line is `# PATH`, or if its fence has `file=PATH`.
- If a block is saved under ipubuild/, or a transcript edits a file there, the project copies the source
  and the locks, and commits them.
- A block whose fence is `sh run` must succeed in bash. All of a page's run in one shell.
- A `console` block is a transcript. Each `$` line must print what follows it, but for times and `...`.
  It must fail if that has an `error:` line.
"""

import ast
import doctest
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parent.parent
PARSERS = {"python": ast.parse, "toml": tomllib.loads, "json": json.loads}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    found = tokens(page)
    titles = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for token in (child for parent in tokens(page) for child in parent.children or ()):
        link = token.attrGet("href") or token.attrGet("src")
        if link and "://" not in link:
            name, _, anchor = link.partition("#")
            file = page.parent / name if name else page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                yield f"the link {link} leads nowhere"


def wrong_transcripts(expected, folder):
    """What each command printed is in a file that is named by its number."""
    for number, shown in enumerate(expected):
        printed = Path(folder, f".printed{number}").read_text("utf-8")
        if not doctest.OutputChecker().check_output(
            re.sub(r"\d+\.\d+ s\b", "... s", shown), printed, doctest.ELLIPSIS
        ):
            yield f"a transcript shows:\n{shown}but its command printed:\n{printed}"


def failed_examples(page, folder):
    script, examples, expected = ["ipubuild init >/dev/null", 'ln -s "$(command -v doit)" doitw'], 0, []
    if re.search(r"(?m)^(# |```.*file=|\$ .* )ipubuild/", page.read_text("utf-8")):
        script.append(shlex.join(["cp", "-RL", str(ROOT / "ipubuild"), str(ROOT / "tests"), "."]))
        script.append(f"cp {shlex.quote(str(ROOT))}/rules/*.lock rules && git init -q && git add .")
        script.append(
            "git -c user.name=ci -c user.email=ci@localhost -c commit.gpgsign=false commit -qm Start"
        )
        script.append('export PYTHONPATH="$PWD:$PWD/tests"')
    for block in (token for token in tokens(page) if token.type == "fence"):
        language, *words = block.info.split() or [""]
        try:
            PARSERS.get(language, str)(block.content)
        except (SyntaxError, ValueError) as error:
            yield f"line {block.map[0] + 1}: {error}"
        named = re.search(r"\bfile=(\S+)", block.info) or re.match(r"# ([\w./-]+\.\w+)\n", block.content)
        if "run" in words:
            script.append(block.content)
            examples += 1
        elif language == "console":
            for step in re.split(r"(?m)^\$ ", block.content)[1:]:
                line, _, shown = step.partition("\n")
                printed = shlex.quote(f"{folder}/.printed{len(expected)}")
                script.append(
                    f"{line} >{printed} 2>&1 && exit 1" if "\nerror: " in shown else f"{line} >{printed}"
                )
                expected.append(shown)
            examples += 1
        elif named:
            script.append(
                f"mkdir -p {Path(named[1]).parent}; printf %s {shlex.quote(block.content)} >{named[1]}"
            )
    if examples:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("IPUBUILD_")}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        command = ["bash", "-euxo", "pipefail", "-c", "\n".join(script)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=folder, env=environment, **options)
        if done.returncode:
            yield f"an example failed:\n{done.stdout[-3000:]}"
        else:
            yield from wrong_transcripts(expected, folder)
    print(f"{page.name}: ran {examples} examples", flush=True)


def main(pages):
    faults = []
    for page in pages:
        with tempfile.TemporaryDirectory() as folder:
            faults += [
                f"{page.name}: {fault}" for fault in (*broken_links(page), *failed_examples(page, folder))
            ]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]] or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
