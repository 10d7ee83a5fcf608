"""Seeded random graphs and recipes, with awkward sizes."""

import math

from compiling import planned
from random_steps import KINDS, SIZES, Step

from ipubuild.ipu.compiler.graph.builder import GraphBuilder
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
