"""Python stages of one's own. `doit build:words` counts each text's words, and adds up the counts."""

import ipubuild
from ipubuild import Family, Files, Stage, Target

DOIT_CONFIG = ipubuild.doit_config()

texts = Stage("words/read", "counting:read", {"folder": Files("texts", ["*.txt"])}, split=True)
counts = Family(
    "words/count",
    texts,
    lambda name, _: Stage(f"words/count/{name}", "counting:count", {"text": texts[name]}),
)
top = Stage("words/top", "counting:top", {"counts": counts, "limit": 3})


def task_ipubuild():
    return ipubuild.tasks(Target("words", {"top.json": top}))
