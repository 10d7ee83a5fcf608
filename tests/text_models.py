"""A tiny decoder, a tiny sentence model, and a tokenizer for both."""

import json

import numpy as np
import onnx
from onnx_models import model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from ipubuild.ipu.models.onnx.reference import onnx_runtime

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "<|im_start|>", "<|im_end|>"]
WORDS = [*SPECIAL, *(f"w{number}" for number in range(len(SPECIAL), 40))]
POSITIONS = {
    "input": "place = Gather(places:32x32, position_ids)",
    "length": "now = Range(length, total, #1)   place = Gather(places:32x32, now)",
    "slice": "a = Reshape(length, #[1])   b = Reshape(total, #[1])   place = Slice(places:32x32, a, b)",
    "product": "now = Range(length, total, #1)   f = Cast<to=1>(now)   place = Mul(f, places:32)",
}
_LAYER = """
    n_@ = LayerNormalization(x_@, gain_@:32, bias_@:32)
    q_@ = MatMul(n_@, wq_@:32x32)   qr_@ = Reshape(q_@, #[0,0,4,8])   qt_@ = Transpose<perm=[0,2,1,3]>(qr_@)
    k_@ = MatMul(n_@, wk_@:32x32)   kr_@ = Reshape(k_@, #[0,0,4,8])   kt_@ = Transpose<perm=[0,2,1,3]>(kr_@)
    v_@ = MatMul(n_@, wv_@:32x32)   vr_@ = Reshape(v_@, #[0,0,4,8])   vt_@ = Transpose<perm=[0,2,1,3]>(vr_@)
    "present.@.key" = Concat<axis=2>("past_key_values.@.key", kt_@)
    "present.@.value" = Concat<axis=2>("past_key_values.@.value", vt_@)
    keys_@ = Transpose<perm=[0,1,3,2]>("present.@.key")   s_@ = MatMul(qt_@, keys_@)
    scaled_@ = Mul(s_@, #1.5)   t_@ = Add(scaled_@, hiding)   p_@ = Softmax(t_@)
    o_@ = MatMul(p_@, "present.@.value")   ot_@ = Transpose<perm=[0,2,1,3]>(o_@)
    or_@ = Reshape(ot_@, #[0,0,-1])   y_@ = MatMul(or_@, wo_@:32x32)   x_NEXT = Add(x_@, y_@)
"""


def decoder(layers=3, positions="input", window=10**6, edit=lambda text: text, **tensors):
    """One step, with optimum's names. It attends to the last `window` tokens. `edit` may change its text."""
    body = f"""
        sizes = Shape("past_key_values.0.key")   length = Gather(sizes, #2)   total = Add(length, #1)
        word = Gather(table:40x32, input_ids)   {POSITIONS[positions]}
        placed = Add(word, place)   x_0 = Mul(placed, #16.0)
        slots = Range(#0, total, #1)   age = Sub(length, slots)   near = Less(age, #{window})
        filled = Cast<to=9>(attention_mask)   seen = And(filled, near)   hiding = Where(seen, #0.0, #-3.4e38)
    """
    body += "".join(_LAYER.replace("@", str(at)).replace("NEXT", str(at + 1)) for at in range(layers))
    caches = [f"{at}.{kind}" for at in range(layers) for kind in ("key", "value")]
    inputs = ["int64[b,t] input_ids", "int64[b,all] attention_mask"]
    inputs += ["int64[b,t] position_ids"] * (positions == "input")
    inputs += [f'float[b,4,past,8] "past_key_values.{each}"' for each in caches]
    outputs = ["float[b,t,40] logits", *(f'float[b,4,all,8] "present.{each}"' for each in caches)]
    signature = f"({', '.join(inputs)}) => ({', '.join(outputs)})"
    return model(edit(signature), edit(body + f"logits = MatMul(x_{layers}, head:32x40)"), **tensors)


def greedy(made, prompt, count):
    """ONNX Runtime's new tokens, and its logits after every token."""
    session = onnx_runtime().InferenceSession(made.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    pasts = {name: np.zeros((1, 4, 0, 8), np.float32) for name in names if "past" in name}
    ids, rows = [*prompt], []
    for at in range(len(prompt) + count - 1):
        step = {"input_ids": [[ids[at]]], "attention_mask": [[1] * (at + 1)], "position_ids": [[at]]}
        logits, *presents = session.run(None, {name: np.array((step | pasts)[name]) for name in names})
        pasts = dict(zip(pasts, presents, strict=True))
        rows.append(logits.ravel())
        ids += [int(logits.argmax())] * (at + 1 == len(ids))
    return ids[len(prompt) :], np.array(rows)


def sentence_model(head="", outputs="float[b,t,32] hidden", **tensors):
    """Every token attends to those that are not padding."""
    body = """
        word = Gather(table:40x32, input_ids)   kind = Gather(kinds:2x32, token_type_ids)
        x = Add(word, kind)   q = MatMul(x, wq:32x32)   k = Transpose<perm=[0,2,1]>(x)   s = MatMul(q, k)
        keys = Unsqueeze(attention_mask, #[1])   seen = Cast<to=9>(keys)   t = Where(seen, s, #-3.4e38)
        p = Softmax(t)   mixed = MatMul(p, x)   up = MatMul(mixed, wup:32x48)   down = MatMul(up, wdown:48x32)
        y = Add(x, down)   bent = Tanh(mixed)   mild = MatMul(bent, wmild:32x32)   hidden = Add(y, mild)
    """
    inputs = "int64[b,t] input_ids, int64[b,t] attention_mask, int64[b,t] token_type_ids"
    return model(f"({inputs}) => ({outputs})", body + head, **tensors)


def tokenizer(is_bert=True):
    """It has a word for each id. As BERT's do, it may mark texts and pairs, and cut them to 4 tokens."""
    made = Tokenizer(models.WordPiece({word: at for at, word in enumerate(WORDS)}, unk_token="[UNK]"))
    made.pre_tokenizer, made.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    if is_bert:
        made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        made.enable_truncation(4)
    return made


def save(folder, made, is_bert=True, **settings):
    """Each of the `settings` is a JSON file beside the model."""
    folder.mkdir(exist_ok=True)
    onnx.save(made, folder / "model.onnx")
    tokenizer(is_bert).save(str(folder / "tokenizer.json"))
    for name, entries in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(entries))
