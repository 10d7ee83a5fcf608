"""`ipubuild init`: writes a working project."""

from collections.abc import Iterator
from pathlib import Path

from ipubuild.core.files import read_file
from ipubuild.core.store.policy import DEFAULT_TEXT
from ipubuild.init import cargo, cmake, make, survey

_RULES = Path(__file__).parents[1] / "starter"  # A link to the repository's rules/, which a wheel copies.
# As in pyproject.toml's package-data.
_PATTERNS = "*.toml", "*.scales.json", "*.means.json", "*.recipe.json"
_DODO = """import ipubuild

DOIT_CONFIG = ipubuild.doit_config()


def task_ipubuild():
    return ipubuild.tasks()
"""
_IGNORED = "cache/store/\n.doit.db*\n__pycache__/\n"
# The first that fits is taken, because a Makefile beside the others wraps them or was written by them.
_TOOLS = {"cargo": cargo, "cmake": cmake, "make": make}
# It needs no compiler, so it builds anywhere.
_COMMANDS = {
    "hello/hello.txt": "Hello,\n",
    "hello/world.txt": "world.\n",
    "rules/hello.toml": """\
# Each [stage.NAME] is a command. `doit build:hello` writes build/hello/, and keeps every result.

[variables]  # `doit build:hello joint=+` overrides it.
joint = " "

[stage.upper]
foreach = "hello/*.txt"  # A stage for each file.
run = ["dd", "conv=ucase", "status=none", "if={file}", "of={stem}.upper"]
outputs = ["{stem}.upper"]

[stage.join]
run = ["sh", "-c", 'cat "$@" | paste -s -d "$0" - >greeting.txt', "{joint}", "{upper}"]
needs = ["upper"]
outputs = ["greeting.txt"]

[stage.test]
run = ["grep", "HELLO", "greeting.txt"]
needs = ["join"]
pool = "verdict"  # It runs once for each distinct greeting.
timeout = "1 minute"
""",
}


def init(folder: Path, commands: bool = False) -> Iterator[str]:
    """Says what it does. It replaces no file, and adds no calibration or recipe to an existing rule."""
    files = {"dodo.py": _DODO, "cache/policy.toml": DEFAULT_TEXT}
    fitting = (name for name, tool in _TOOLS.items() if any((folder / each).is_file() for each in tool.FILES))
    tool, gap, root = next(fitting, "hello"), "", folder.resolve()
    own = survey.in_build(root)
    # A delivery replaces all that is in its folder.
    is_taken = (root / "build" / tool).exists() and tool not in survey.delivered(root)
    target = f"{tool}-build" if is_taken and tool in _TOOLS else tool
    rule = f"rules/{target}.toml"
    if commands and (folder / rule).exists():
        yield f"kept {folder / rule}"
    elif commands and tool in _TOOLS:
        found, gap = _rule(root, tool, own)
        files[rule] = found.text(target, survey.ours(root, target))
        own = [name for name in found.optional if name.startswith("build/")]
    elif commands:
        files |= _COMMANDS
    for file in [] if commands else sorted(file for pattern in _PATTERNS for file in _RULES.glob(pattern)):
        if file.suffix == ".toml" or not (folder / "rules" / f"{file.name.partition('.')[0]}.toml").exists():
            files[f"rules/{file.name}"] = file.read_text("utf-8")
    deliveries = [f"{Path(name).stem}/" for name in files if Path(name).match("rules/*.toml")]
    ignored = [f"/build/{each}" for each in (*deliveries, *survey.REPORTS)] if own else ["/build/"]
    files[".gitignore"] = "\n".join([*ignored, _IGNORED])
    for name, text in files.items():
        path = folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            yield f"wrote {path}"
        elif name == "dodo.py" and b"ipubuild" not in read_file(path):
            yield f"kept {path}; add this to it, merging any DOIT_CONFIG of yours with `|`:\n\n{_DODO}"
        elif name == ".gitignore" and b"cache/store" not in read_file(path):
            yield f"kept {path}; add {', '.join(ignored)}, cache/store/ and .doit.db* to it"
        else:
            yield f"kept {path}"
    if own:
        yield (
            f"build/ holds sources, such as {own[0]}, but ipubuild writes there and `*` skips it. A stage "
            "gets only those that its rule names, and `gate` and `compare` fail until you move them."
        )
    elif commands and (folder / "build").is_dir():
        yield "build/ seems to hold only products, for git to ignore. Move any sources out of it."
    if strangers := survey.strangers(root):
        yield (
            "ipubuild takes every rules/*.toml for a rule and every rules/*.lock for a lock, so `gate` fails "
            f"until you move {', '.join(strangers)} to another folder, such as rules/own/."
        )
    where = f", in {folder}" if folder != Path() else ""
    if gap:
        yield f"The outputs are not known, because {gap}."
        yield f"Next{where}: fill in `outputs` in {rule}, and run `doit build:{target}`."
    elif commands:
        yield f"Next{where}: `doit build:{target}`. Then put your own commands in rules/."
    else:
        yield f"Next{where}: `doit build:vit` (small), or `doit build:siglip` (downloads 3.5 GB)."


def _rule(root: Path, tool: str, own: list[str]) -> tuple[survey.Rule, str]:
    """Returns the rule for a build tool's project and, if it has no outputs, the reason."""
    left_out = survey.generated(root)
    rule = _TOOLS[tool].draft(root, [*left_out, *survey.dangling(root, left_out)])
    rule.optional += own
    try:
        _TOOLS[tool].complete(root, rule)
    except survey.Unknown as reason:
        return rule, str(reason).rstrip(".")
    return rule, "" if rule.outputs else f"{tool} names no file that it builds by default"
