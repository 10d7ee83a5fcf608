"""One step of a random graph: an operator on `x`, which has three axes, as its result has.

Each keeps values near 1 and away from poles, so that FP16 can be judged by its relative error.
"""

import math

import numpy as np
from attrs import frozen

from ipubuild.graph import Tensor

SIZES = (1, 2, 3, 7, 16, 17, 24, 33, 40, 72)
LARGE = 3000  # Elements. A step does not make such a value larger.


@frozen
class Step:
    b: object
    random: object
    names: object
    iterated: bool
    others: list

    def then(self, op, *operands, **attributes):
        return getattr(self.b, op)(next(self.names), *operands, **attributes)

    def parameter(self, *shape):
        name = next(self.names)
        return self.b.parameter(name, shape, Tensor(name + ".{i}" * self.iterated, shape))

    def noise(self, *shape):
        return np.random.default_rng(self.random.randrange(99)).uniform(-1, 1, shape)

    def part_of(self, shape):
        """A shape that broadcasts to it."""
        sizes = [self.random.choice([1, size, size]) for size in shape]
        return sizes[self.random.randrange(len(shape)) :]

    def beside(self, x):
        """An earlier value, a summary of x, a parameter, a constant or a number."""
        match self.random.randrange(5):
            case 0 if alike := [other for other in self.others if other.shape == x.shape and other != x]:
                return self.then("tanh", self.random.choice(alike))
            case 1 if x.shape[axis := self.random.randrange(3)] > 1:
                return self.then("sigmoid", self.then("mean", x, axis, keepdims=True))
            case 2:
                return self.then("constant", self.noise(*self.part_of(x.shape)))
            case 3:
                return self.random.choice([0.3, 0.75])
        return self.parameter(*self.part_of(x.shape))

    def positive(self, x):
        return self.then("add", self.then("sigmoid", x), 1.5)

    def sliding(self, sizes):
        window = [self.random.randint(1, min(3, size)) for size in sizes]
        dilation = [self.random.choice([1, 2]) if size > 4 else 1 for size in sizes]
        padding = [[self.random.randrange(taps) for _ in "ab"] for taps in window]
        return window, {
            "stride": [self.random.randint(1, 3) for _ in sizes],
            "dilation": dilation,
            "padding": padding,
        }


def gemm(s, name, x):
    columns, inner = s.random.choice(SIZES[2:]), x.shape[-1]
    if s.random.random() < 0.2:  # A weight that must be computed first.
        return s.b.gemm(
            name, x, s.then("multiply", s.then("transpose", s.parameter(inner, columns), (1, 0)), 0.5)
        )
    return s.b.gemm(name, x, s.parameter(columns, inner))


def matmul(s, name, x):
    if s.random.random() < 0.5:
        batch = s.random.choice([[], [1], x.shape[:1]])
        return s.b.matmul(name, x, s.parameter(*batch, x.shape[-1], s.random.choice(SIZES)))
    y = s.then("divide", s.then("transpose", s.then("sigmoid", x), (0, 2, 1)), x.shape[-1])
    return s.b.matmul(name, s.positive(x), y)


def binary(s, name, x):
    op, y = s.random.choice(["add", "add", "subtract", "multiply", "maximum", "minimum"]), s.beside(x)
    return s.b.apply(op, name, *s.random.choice([(x, y), (y, x)]))


def guarded(s, name, x):
    match s.random.choice(["divide", "power", "select", "log", "sqrt", "reciprocal"]):
        case "divide":
            return s.b.divide(name, x, s.positive(s.beside(x)))
        case "power":
            base, exponent = s.random.choice(
                [(s.positive(x), s.then("tanh", s.beside(x))), (s.then("tanh", x), 3)]
            )
            return s.b.power(name, base, exponent)
        case "select":
            return s.b.select(name, s.then("constant", s.noise(*s.part_of(x.shape)) > -0.5), x, s.beside(x))
        case op:
            return s.b.apply(op, name, s.positive(x))


def unary(s, name, x):
    op = s.random.choice(["relu", "silu", "sigmoid", "tanh", "exp", "erf"])
    return s.b.apply(op, name, s.then("minimum", x, 1) if op == "exp" else x)


def gelu(s, name, x):
    biased = s.random.random() < 0.5
    return s.b.gelu(
        name, s.then("add", x, s.parameter(x.shape[-1])) if biased else x, exact=s.random.random() < 0.5
    )


def norm(s, name, x):
    if (width := x.shape[-1]) < 7 or s.random.random() < 0.5:
        return s.b.rmsnorm(name, x, s.parameter(width), epsilon=0.01)
    return s.b.layernorm(name, x, s.parameter(width), s.parameter(width), epsilon=0.01)


def softmax(s, name, x):
    return s.then("multiply", s.b.softmax(name, x, axis := s.random.randrange(-3, 3)), x.shape[axis])


def reduction(s, name, x):
    op, axes = s.random.choice(["sum", "mean", "max"]), s.random.sample(range(3), s.random.randint(1, 3))
    found = getattr(s.b, op)(name, s.positive(x), axes, keepdims=s.random.random() < 0.5)
    found = s.then("divide", found, math.prod(x.shape[axis] for axis in axes)) if op == "sum" else found
    kept = s.then("reshape", found, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return s.then("multiply", x, s.then("broadcast", kept, x.shape) if s.random.random() < 0.3 else kept)


def attention(s, name, x):
    (batch, queries, width), random = x.shape, s.random
    heads = random.choice([count for count in (1, 2, 3, 4) if width % count == 0])
    shared = random.choice([heads, 1, 2 if heads == 4 else heads])
    memory = random.choice([other for other in s.others if other.shape[::2] == x.shape[::2]] + [x])
    memory, keys = s.then("slice", memory, 2, 0, width // heads * shared), memory.shape[1]
    mask = s.noise(*s.part_of((batch, heads, queries, keys)))
    options = {
        "scale": 0.11,
        "causal": True,
        "mask": s.then("constant", np.where(mask < -0.6, random.choice([-np.inf, -1e9]), mask)),
        "padding": s.then("constant", s.noise(batch, keys) > -0.5),
    }
    chosen = {key: options[key] for key in random.sample(sorted(options), random.choice([0, 0, 1, 2, 4]))}
    return s.b.attention(name, x, memory, memory, heads=heads, kv_heads=shared, **chosen)


def _as_image(s, x):
    """[batch, channels, length], or the same with two axes for the length."""
    heights = [size for size in range(1, x.shape[2] + 1) if x.shape[2] % size == 0]
    height = s.random.choice(heights)
    return s.random.choice([x, s.then("reshape", x, (*x.shape[:2], height, x.shape[2] // height))])


def _flat(s, image):
    return s.then("reshape", image, (*image.shape[:2], math.prod(image.shape[2:])))


def conv(s, name, x):
    image, channels = _as_image(s, x), x.shape[1]
    groups = s.random.choice(
        [1, s.random.choice([size for size in range(1, channels + 1) if channels % size == 0])]
    )
    outputs = groups * s.random.choice(SIZES[: 5 if groups < 4 else 2])
    window, sliding = s.sliding(image.shape[2:])
    weights = [s.parameter(outputs, channels // groups, *window), s.parameter(outputs)][
        : s.random.randint(1, 2)
    ]
    return _flat(s, s.b.conv(name, image, *weights, groups=groups, **sliding))


def pool(s, name, x):
    image = _as_image(s, x)
    window, sliding = s.sliding(image.shape[2:])
    if s.random.random() < 0.5:
        return _flat(s, s.b.max_pool(name, image, window, **sliding))
    return _flat(s, s.b.average_pool(name, image, window, count_padding=s.random.random() < 0.5, **sliding))


def pad(s, name, x):
    mode = s.random.choice(["constant", "constant", "edge", "reflect", "wrap"])
    widths = [[s.random.choice([0, 0, 1, 3]) * (math.prod(x.shape) < LARGE) for _ in "ab"] for _ in x.shape]
    return s.b.pad(name, x, widths, mode=mode, value=s.random.choice([0, 0.5]) * (mode == "constant"))


def sliced(s, name, x):
    size = x.shape[axis := s.random.randrange(3)]
    start, stop = s.random.randrange(size // 2 + 1), size - s.random.randrange((size + 2) // 3)
    if (step := s.random.choice([1, 1, 2, 3, -1, -2])) < 0:
        start, stop = stop - 1, start - 1
    return s.b.slice(name, x, axis, start, stop, step)


def transpose(s, name, x):
    return s.b.transpose(name, x, s.random.sample(range(3), 3))


def reshape(s, name, x):
    return s.b.reshape(name, x, s.random.sample(x.shape, 3))


def concat(s, name, x):
    alike = [other for other in s.others if other.shape == x.shape]
    parts = [x, s.random.choice([*alike, s.parameter(*x.shape)])]
    return s.b.concat(name, parts[: 1 + (math.prod(x.shape) < LARGE)], s.random.randrange(3))


KINDS = [
    [gemm, gemm, matmul],
    [binary, binary, guarded],
    [unary, gelu, guarded],
    [norm, softmax, reduction],
    [attention, conv, pool],
    [pad, sliced, transpose, reshape, concat],
]
