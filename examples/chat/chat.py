"""Answers each line that you type: python chat.py"""

import sys
from pathlib import Path

import ipubuild

TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"  # As SmolLM2 was trained.

with ipubuild.load(Path(__file__).parent / "build/chat/chat.ipupkg") as model:
    print("Ask something. Ctrl-D ends.", file=sys.stderr)
    for question in filter(None, map(str.strip, sys.stdin)):
        try:
            for piece in model.stream(TURN.format(question), max_new_tokens=100):
                print(piece, end="", flush=True)
        except ipubuild.BuildError as error:
            print(error, end="")
        print("\n")
