"""Greedy decoding on the simulator."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.inputs.preparation import Generation
from ipubuild.ipu.models.inputs.texts import Tokenizer
from ipubuild.ipu.package import decoding
from ipubuild.ipu.sim.simulate import Simulator


def checked(prompt: Any, count: Any, generation: Generation, vocabulary: int) -> list[int]:
    """The prompt's ids, if so many more tokens can follow them."""
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(ids, bytes) or not isinstance(ids, Sequence) or not all(map(_is_whole, ids)):
        raise BuildError(f"A prompt must be a text or a flat list of token ids, not {prompt!r:.60}.")
    if not ids:
        raise BuildError("The prompt has no tokens.")
    if outside := [each for each in ids if not 0 <= each < vocabulary]:
        raise BuildError(
            f"The prompt has the id {outside[0]}, and the model's are from 0 to {vocabulary - 1:,}."
        )
    if not _is_whole(count) or count < 0:
        raise BuildError(f"The number of new tokens must be a whole number, 0 or more, not {count!r:.60}.")
    if len(ids) + count > generation.context:
        raise BuildError(
            f"The prompt's {len(ids):,} tokens and {count:,} new ones would pass the context of "
            f"{generation.context:,}. Ask for fewer, or build with a larger generate.context."
        )
    return [*map(int, ids)]


def tokens(simulator: Simulator, prompt: Sequence[int], count: int, ends: Sequence[int]) -> Iterator[int]:
    """Up to `count` new ones. An end token is the last."""
    ids = [*prompt]  # It grows while its runs are taken.
    runs = (decoding.run(*each) for each in enumerate(ids if count else ()))
    for seen, outputs in enumerate(simulator.in_turn(runs, len(prompt) + count), 1):
        if seen < len(prompt):
            continue
        if np.isnan(logits := outputs[decoding.LOGITS]).any():
            raise BuildError(
                f"The logits after token {seen:,} hold a NaN. validate:T compares them with the file's."
            )
        ids.append(int(logits.argmax()))
        yield ids[-1]
        if ids[-1] in ends or len(ids) == len(prompt) + count:
            return


def pieces(new: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    """Their text, as it comes. A character may take several tokens, and is held back until it is whole."""
    ids, given, text = [], 0, ""
    for token in new:
        ids.append(token)
        text = tokenizer.decode(ids)
        if piece := text.rstrip("\ufffd")[given:]:
            given += len(piece)
            yield piece
    if text[given:]:
        yield text[given:]


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
