"""Runs the module on two sentences, and fails unless it gives what ONNX's reference evaluator does."""

import os
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

SENTENCES = ["[CLS] the quick brown fox jumps over the lazy dog [SEP]", "[CLS] hello world [SEP]"]
LENGTH = 16

vocabulary = Path("model/vocab.txt").read_text("utf-8").split("\n")
ids = np.zeros((len(SENTENCES), LENGTH), np.int64)
for row, words in enumerate(map(str.split, SENTENCES)):
    ids[row, : len(words)] = [vocabulary.index(word) for word in words]
inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}

(expected,) = ReferenceEvaluator("model/model.onnx").run(None, inputs)
for name, array in (inputs | {"expected": expected}).items():
    np.save(f"{name}.npy", array)

command = ["iree-run-module", "--module=minilm.vmfb", "--device=local-task", "--expected_f32_threshold=1e-4"]
command += [*(f"--input=@{name}.npy" for name in inputs), "--expected_output=@expected.npy"]
os.execvp(command[0], command)
