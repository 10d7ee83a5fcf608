"""Seeded random graphs and recipes, with awkward sizes."""

import math

from compiling import planned

from ipubuild.compiler.graph.builder import GraphBuilder
from ipubuild.compiler.graph.ir import Tensor
from ipubuild.compiler.plan.recipe import Recipe

SIZES = (1, 2, 3, 7, 16, 17, 24, 33, 40, 72)


def random_graph(random):
    builder, names = GraphBuilder(), map("n{}".format, range(1000))

    def parameter(shape, iterated):
        name = next(names)
        return builder.parameter(name, shape, Tensor(name + ".{i}" * iterated, tuple(shape)))

    def step(x, others, iterated):
        name, width = next(names), x.shape[-1]
        alike = [other for other in others if other.shape == x.shape]
        match random.choice(["gemm", "gemm", "add", "gelu", "norm", "attention", "view", "view"]):
            case "gemm":
                return builder.gemm(name, x, parameter((random.choice(SIZES[2:]), width), iterated))
            case "add":
                shape = [random.choice([1, size, size]) for size in x.shape][random.randrange(len(x.shape)) :]
                return builder.add(name, x, random.choice([*alike, parameter(shape, iterated)]))
            case "gelu":
                biased = builder.add(next(names), x, parameter((width,), iterated))
                return builder.gelu(name, random.choice([x, biased]), exact=random.random() < 0.5)
            case "norm" if width > 6:
                return builder.layernorm(
                    name, x, parameter((width,), iterated), parameter((width,), iterated)
                )
            case "attention":
                heads = random.choice([count for count in (1, 2, 3, 4) if width % count == 0])
                memory = random.choice([other for other in others if other.shape[::2] == x.shape[::2]] + [x])
                return builder.attention(name, x, memory, memory, heads=heads)
        axis = random.randrange(3)
        match random.choice(["slice", "transpose", "concat", "reshape"]):
            case "slice":
                start = random.randrange(x.shape[axis] // 2 + 1)
                return builder.slice(
                    name, x, axis, start, x.shape[axis] - random.randrange((x.shape[axis] + 2) // 3)
                )
            case "transpose":
                return builder.transpose(name, x, random.sample(range(3), 3))
            case "concat" if math.prod(x.shape) < 3000:
                return builder.concat(name, [x, random.choice([*alike, parameter(x.shape, iterated)])], axis)
        return builder.reshape(name, x, random.sample(x.shape, 3))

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
    outer = chain([builder.input("x", shape)], random.randrange(1, 4))
    if random.random() < 0.5:
        carried = [outer[-1], parameter(outer[-1].shape, False)]
        outer += builder.repeat("loop", random.randint(1, 3), carried, body)
        return builder.finish(outer[-2], chain(outer, 1)[-1])
    return builder.finish(chain(outer, 2)[-1])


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
            "rows": [0, 1, 4],
            "copies": ["Direct", "Staged"],
            "cast_storage": ["ReuseIfSmaller"],
        }
        choices = values.get(table[1] or table[0]) or decisions[path].others or [decisions[path].value]
        recipe = recipe.edited({path: random.choice(choices)})
    return planned(graph, tiles, precision, recipe.as_json(), drop_stale=True).recipe.as_json()
