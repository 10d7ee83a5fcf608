"""A project with a compiler, two models and a card that prints figures."""

from projects import Folder, git, shell

COMPILER = "[gate]\ncheck = false\ncompare = false\nrepro = false\n" + shell(
    "make", "sh -n src/plan && cp src/plan compiler", inputs=["src"], outputs=["compiler"]
)
BOUNDS = """[figures]
cycles = { better = "lower", tolerance = "1%" }
cosine = { better = "higher", tolerance = 0.001, limit = 0.99 }
"""


def models(runs, bounds=BOUNDS):
    """The card adds a line to the file `runs` each time."""
    each = {"foreach": "models/*.model"}
    package = shell(
        "package", "sh compiler {file} >{stem}.pkg", targets=["compiler"], outputs=["{stem}.pkg"], **each
    )
    script = f"echo >>{runs}; cat {{stem}}.pkg; ! grep -q wrong {{stem}}.pkg"
    card = shell("card", script, needs=["package"], pool="verdict", figures=["cycles", "cosine"], **each)
    return f"[gate]\nrepro = false\n{bounds}{package}{card}"


class Carded(Folder):
    def __init__(self, root, runs):
        self.runs = runs
        files = {"rules/compiler.toml": COMPILER, "rules/t.toml": models(runs), "models/a.model": "1"}
        ignored = "build/\ncache/\n.doit.db*\n__pycache__/\n"
        super().__init__(root, files | {"models/b.model": "10", ".gitignore": ignored})
        self.plan()
        git(root, "init", "-q", "-b", "main")

    def plan(self, cycles=1000, cosine=0.999, word="", comment=""):
        self.write(
            {"src/plan": f"echo cycles=$(($(cat $1) * {cycles})) cosine={cosine} {word} # {comment}\n"}
        )

    def commit(self, subject="Work"):
        git(self.root, "add", "-A")
        git(self.root, "commit", "-q", "--allow-empty", "-m", subject)
        return git(self.root, "rev-parse", "HEAD").strip()

    def card_runs(self):
        """Since the last call."""
        count = len(self.runs.read_text()) if self.runs.exists() else 0
        self.runs.unlink(missing_ok=True)
        return count
