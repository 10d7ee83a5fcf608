"""Seeded random graphs and recipes, with awkward sizes."""

import itertools
import math

import numpy as np
from compiling import planned
from random_steps import KINDS, SIZES, Step

from ipubuild.ipu.compiler.graph.builder import GraphBuilder
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.compiler.plan.recipe import Recipe


def random_graph(random):
    builder, names = GraphBuilder(), map("n{}".format, range(1000))

    def step(x, others, iterated):
        kind = random.choice(random.choice(KINDS))
        return kind(Step(builder, random, names, iterated, others), next(names), x)

    def parameter(shape, iterated):
        return Step(builder, random, names, iterated, []).parameter(*shape)

    def chain(values, length, iterated=False):
        values = list(values)
        for _ in range(length):
            values.append(step(values[-1], values, iterated))
        return values

    def body(x, y):
        last = chain([*outer, y, x], random.randrange(3), iterated=True)[-1]
        flat = builder.reshape(next(names), last, (1, math.prod(last.shape)))
        if flat.shape[1] >= math.prod(x.shape):
            flat = builder.slice(next(names), flat, 1, 0, math.prod(x.shape))
            last = builder.add(next(names), builder.reshape(next(names), flat, x.shape), y)
        else:
            last = builder.gelu(next(names), y)
        return random.choice([[last, x], [y, x], [last, last], [last, y], [outer[-1], last]])

    shape = random.choice([1, 1, 2, 3]), random.choice(SIZES), random.choice(SIZES[2:])
    first = builder.input("x", shape)
    if random.random() < 0.2:
        ids = builder.input("ids", (shape[1] + 1, shape[0]), integer=True)
        ids = builder.transpose(next(names), builder.slice(next(names), ids, 0, 1, shape[1] + 1), (1, 0))
        first = builder.add("first", builder.embedding("found", parameter((9, shape[2]), False), ids), first)
    outer = chain([first], random.randrange(1, 5))
    if random.random() < 0.5:
        carried = [outer[-1], parameter(outer[-1].shape, False)]
        outer += builder.repeat("loop", random.randint(1, 3), carried, body)
        return builder.finish(outer[-2], chain(outer, 1)[-1])
    return builder.finish(named=chain(outer, 2)[-1])


def random_encoder(random):
    """Its projections are joined or apart, with or without biases, and its norms come before or after."""
    b, names = GraphBuilder(), map("n{}".format, itertools.count())
    batch, tokens = random.choice([1, 1, 2]), random.choice([1, 5, 16, 27, 40, 70])
    heads, depth = random.choice([1, 2, 4]), random.choice([8, 24, 32])
    width, shared, op = heads * depth, random.choice([1, heads]), random.choice(["gemm", "matmul"])

    def parameter(*shape):
        return b.parameter(name := next(names), shape, Tensor(name + ".{i}", shape))

    def dense(x, columns):
        weight = parameter(*(columns, x.shape[-1])[:: 1 if op == "gemm" else -1])
        y = b.apply(op, next(names), x, weight)
        return b.add(next(names), y, parameter(columns)) if random.random() < 0.8 else y

    def norm(x):
        if random.random() < 0.3:
            return b.rmsnorm(next(names), x, parameter(width))
        return b.layernorm(next(names), x, parameter(width), parameter(width))

    def attention(x):
        sizes = width, shared * depth, shared * depth
        if random.random() < 0.7:
            joined, edges = dense(x, sum(sizes)), itertools.pairwise(np.cumsum([0, *sizes]).tolist())
            q, k, v = (b.slice(next(names), joined, -1, *span) for span in edges)
        else:
            q, k, v = (dense(x, size) for size in sizes)
        noise = np.random.default_rng(0).uniform(-1, 1, (tokens, tokens))
        options = {
            "causal": True,
            "mask": b.constant(next(names), noise[: random.choice([1, tokens])]),
            "padding": b.constant(next(names), np.resize(noise > -0.5, (batch, tokens))),
        }
        chosen = {key: options[key] for key in random.sample(sorted(options), random.choice([0, 1, 3]))}
        return dense(b.attention(next(names), q, k, v, heads=heads, kv_heads=shared, **chosen), width)

    def mlp(x):
        return dense(b.gelu(next(names), dense(x, random.choice([40, 96]))), width)

    def layer(x):
        is_pre_norm = random.random() < 0.5
        for block in attention, mlp:
            x = (
                b.add(next(names), block(norm(x)), x)
                if is_pre_norm
                else norm(b.add(next(names), block(x), x))
            )
        return [x]

    return b.finish(*b.repeat("layers", 2, [b.input("x", (batch, tokens, width))], layer))


def random_recipe(random, graph, tiles, precision):
    """Edits at paths that exist, to values that may or may not serve."""

    def owners():
        embedding = random.sample(range(tiles), random.choice([tiles, tiles, random.randint(1, tiles)]))
        return {"rotation": random.randrange(len(embedding)), "embedding": embedding}

    recipe = Recipe()
    for _ in range(random.randint(1, 6)):
        decisions = planned(graph, tiles, precision, recipe.as_json(), drop_stale=True).decisions
        table = random.choice(
            sorted({(path[0], path[-1] if path[0] in ("plans", "packing") else "") for path in decisions})
        )
        path = random.choice(
            [path for path in decisions if path[0] == table[0] and table[1] in ("", path[-1])]
        )
        values = {
            "owners": [owners()],
            "workspace": [owners()],
            "grid": [[random.randint(1, 3) for _ in range(3)], *decisions[path].others],
            "paired": ["left", "right"],
            "key_block": [5, 16, 32],
            "passes": [2, 3],
            "budget": [0, 2000],
            "rows": [0, 1, 4],
            "copies": ["Direct", "Staged"],
            "cast_storage": ["ReuseIfSmaller"],
        }
        choices = values.get(table[1] or table[0]) or decisions[path].others or [decisions[path].value]
        recipe = recipe.edited({path: random.choice(choices)})
    return planned(graph, tiles, precision, recipe.as_json(), drop_stale=True).recipe.as_json()
