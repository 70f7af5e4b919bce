"""Random convolutional networks, and random ways to cut them."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from converter.capture import capture
from converter.ir.graph import largest, val
from converter.tiling.schedule import Schedule, Stage


def layout_of(model, input_shape):
    return Schedule(capture(model.eval(), input_shape).graph)


class Apply(nn.Module):
    """`function(x, *modules)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def _layer(kind, rank):
    return getattr(nn, f"{kind}{rank}d")


def _each(rng, rank, *choices):
    return tuple(rng.choice(choices) for _ in range(rank))


def convolution(rng, rank):
    return _layer("Conv", rank)(
        4, 4, _each(rng, rank, 1, 2, 3, 5), _each(rng, rank, 1, 1, 2, 3), _each(rng, rank, 0, 1, 2, 3),
        _each(rng, rank, 1, 1, 2), rng.choice([1, 1, 2, 4]), rng.random() < 0.7,
        rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
    )  # fmt: skip


def same(rng, rank):
    mode = rng.choice(["zeros", "reflect", "replicate", "circular"])
    return _layer("Conv", rank)(4, 4, _each(rng, rank, 1, 2, 3, 4), padding="same", padding_mode=mode)


def transposed(rng, rank):
    stride = _each(rng, rank, 1, 2, 3)
    return _layer("ConvTranspose", rank)(
        4, 4, _each(rng, rank, 1, 2, 3, 4), stride, _each(rng, rank, 0, 1, 2),
        tuple(rng.randrange(s) for s in stride), rng.choice([1, 2]), dilation=_each(rng, rank, 1, 1, 2),
    )  # fmt: skip


def pool(rng, rank):
    kernel = _each(rng, rank, 2, 3, 4)
    common = kernel, _each(rng, rank, 1, 2, 3), tuple(rng.randint(0, k // 2) for k in kernel)
    if rng.random() < 0.5:
        return _layer("MaxPool", rank)(*common, rng.choice([1, 1, 2]), ceil_mode=rng.random() < 0.5)
    return _layer("AvgPool", rank)(*common, rng.random() < 0.5, rng.random() < 0.5)


def resize(rng, rank):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    mode = rng.choice(["nearest", "nearest-exact", *smooth, *smooth])
    corners = rng.random() < 0.4 if mode in smooth else None
    if rng.random() < 0.3:
        return nn.Upsample(_each(rng, rank, 11, 17, 30), mode=mode, align_corners=corners)
    return nn.Upsample(None, _each(rng, rank, 2, 2, 3, 1.5, 0.7), mode, corners)


def pad(rng, rank):
    mode = rng.choice(["constant", "reflect", "replicate", "circular"])
    amounts = _each(rng, 2 * rank, 0, 1, 3, *[-1, 6] * (mode == "constant"))
    return Apply(lambda x: F.pad(x, amounts, mode, 0.5 if mode == "constant" else None))


def shuffle(rng, rank):
    if rng.random() < 0.5:
        return nn.Sequential(nn.Conv2d(4, 16, 1), nn.PixelShuffle(2))
    return nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(16, 4, 1))


def pointwise(rng, rank):
    norm = _layer("BatchNorm", rank)(4)
    nn.init.normal_(norm.running_mean)
    return rng.choice([nn.ReLU(), nn.SiLU(), nn.PReLU(4), nn.Hardswish(), nn.Softmax(1), norm])


def residual(rng, rank):
    return Apply(lambda x, a, b: x + b(a(x).relu()), same(rng, rank), same(rng, rank))


def skip(rng, rank):
    def forward(x, down, up, merge):
        y = up(down(x))
        return merge(torch.cat([x, y[(..., *(slice(size) for size in x.shape[2:]))]], 1))

    conv = _layer("Conv", rank)
    return Apply(forward, conv(4, 4, 3, 2, 1), _layer("ConvTranspose", rank)(4, 4, 4, 2, 1), conv(8, 4, 1))


def halves(rng, rank):
    conv = _layer("Conv", rank)(2, 2, 3, padding=1)
    return Apply(lambda x, conv: torch.cat([conv(x.chunk(2, 1)[0]), x.chunk(2, 1)[1]], 1), conv)


def channels_last(rng, rank):
    there, back = (0, *range(2, rank + 2), 1), (0, rank + 1, *range(1, rank + 1))
    return Apply(lambda x, a, b: b(a(x.permute(there))).permute(back), nn.LayerNorm(4), nn.Linear(4, 4))


def whole_image(rng, rank):
    spatial = tuple(range(2, rank + 2))

    def written_out(x):
        grouped = x.reshape(x.shape[0], 2, -1)
        centred = grouped - grouped.mean(-1, keepdim=True)
        return (centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt()).reshape(x.shape)

    def between_channels(x):
        tokens = x.flatten(2)
        return ((tokens @ tokens.mT / tokens.shape[2]).softmax(-1) @ tokens).reshape(x.shape)

    functions = [
        lambda x: x * x.mean(spatial, keepdim=True).sigmoid(),
        lambda x: x / (1 + x.std(spatial[-1:], keepdim=True)) - x.amin(spatial, keepdim=True),
        lambda x: x / (1 + torch.linalg.vector_norm(x, dim=spatial, keepdim=True)),
        lambda x: F.layer_norm(x, x.shape[1:]),
        written_out,
        between_channels,
    ]
    pool = _layer(rng.choice(["AdaptiveAvgPool", "AdaptiveMaxPool"]), rank)(1)
    excite = Apply(lambda x, pool, mix: x * mix(pool(x)).sigmoid(), pool, _layer("Conv", rank)(4, 4, 1))
    norms = [_layer("InstanceNorm", rank)(4, affine=True), nn.GroupNorm(2, 4)]
    for parameter in (parameter for norm in norms for parameter in norm.parameters()):
        nn.init.normal_(parameter)
    return rng.choice([excite, *norms, *map(Apply, functions)])


def attention(rng, rank):
    """Over all positions, and in every other case only over those before."""
    causal = rng.random() < 0.5

    def forward(x, norm, project):
        q, k, v = project(norm(x.flatten(2).mT)).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k[:, :, :40], v[:, :, :40], is_causal=causal)
        return x + y.transpose(2, 3).reshape(x.shape)

    return Apply(forward, nn.LayerNorm(4), nn.Linear(4, 12))


def windows(rng, rank):
    """Attention within shifted windows of 3 by 3, for which the image is padded."""
    shift = rng.choice([0, 1])

    def forward(x, project):
        y = F.pad(x, (0, -x.shape[3] % 3, 0, -x.shape[2] % 3))
        b, c, h, w = y.shape
        y = y.roll((-shift, -shift), (2, 3)).reshape(b, c, h // 3, 3, w // 3, 3)
        q, k, v = project(y.permute(0, 2, 4, 3, 5, 1).reshape(-1, 9, c)).chunk(3, -1)
        y = ((q @ k.mT).softmax(-1) @ v).reshape(b, h // 3, w // 3, 3, 3, c).permute(0, 5, 1, 3, 2, 4)
        return x + y.reshape(b, c, h, w).roll((shift, shift), (2, 3))[..., : x.shape[2], : x.shape[3]]

    return Apply(forward, nn.Linear(4, 12)) if rank == 2 else nn.Identity()


def level(rng, rank):
    """One level of a U-Net, which pads or resizes its enlargement to the skip connection."""
    smooth = ["linear", "bilinear", "trilinear"][rank - 1]
    how = rng.choice(["pad", "pad", "nearest", smooth])

    def forward(x, pool, inner, grow, merge):
        y = inner(pool(x))
        if how == "pad":
            y = grow(y)
            lack = [x.shape[axis] - y.shape[axis] for axis in range(rank + 1, 1, -1)]
            y = F.pad(y, [side for n in lack for side in (n - n // 2, n // 2)])
        else:
            y = F.interpolate(y, x.shape[2:], mode=how)
        return merge(torch.cat([x, y], 1))

    conv, grow = _layer("Conv", rank), _layer("ConvTranspose", rank)(4, 4, 2, 2)
    return Apply(
        forward, _layer("MaxPool", rank)(2), conv(4, 4, 3, padding=1), grow, conv(8, 4, 3, padding=1)
    )


BLOCKS = [convolution, convolution, same, transposed, pool, resize, pad, shuffle, pointwise, residual, skip]
BLOCKS += [halves, channels_last, whole_image, whole_image, attention, windows, level]
#: Those that take any size, and are quick to trace at a dynamic one.
ANY_SIZE = [convolution, transposed, pool, residual, pointwise, pad, whole_image, whole_image, level]


def network(seed, blocks=BLOCKS, ranks=(1, 2, 2, 3), depth=5):
    """A network that accepts the input that comes with it, whose sizes are odd."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank = rng.choice(ranks)
    sizes = [[61, 97, 131], [23, 31, 45], [11, 13, 17]][rank - 1]
    x = y = torch.randn(rng.choice([1, 3]), 4, *_each(rng, rank, *sizes))
    model = nn.Sequential()
    while len(model) < depth:
        block = rng.choice(blocks)(rng, rank).eval()
        try:
            z = block(y)
        except RuntimeError:
            continue
        if z.ndim == y.ndim and min(z.shape[2:]) >= 6 and z.numel() < 200_000 and z.isfinite().all():
            model.append(block)
            y = z
    return model.eval(), x


def can_loop(schedule, start, stop, dimensions):
    results = schedule.results(start, stop)
    fits = all(val(node).ndim + len(dimensions) < 8 for node in results)
    return fits and schedule.channels.isdisjoint(dimensions)


def random_stages(schedule, rng, loops=0.4):
    """Stages as long as they can be, more often than not, cut along any dimensions that allow it."""
    stages, stop = [], len(schedule.steps)
    while stop > 0:
        choices = schedule.choices(stop)
        chosen = rng.sample(sorted(choices), min(len(choices), rng.randint(1, 2)))
        start = max((choices[dimension] for dimension in chosen), default=stop - 1)
        if rng.random() < 0.3:
            start = rng.randrange(start, stop)
        if schedule.channels.intersection(chosen):
            chosen = [dimension for dimension in chosen if dimension not in schedule.dynamic]
        cuts, loop = [], rng.random() < loops
        for dimension in chosen:
            sizes = [
                schedule.size(node, schedule.axes[node][dimension]) for node in schedule.results(start, stop)
            ]
            cuts.append((dimension, min(rng.choice([2, 3, 5]), *map(largest, sizes))))
        stages += [Stage(start, stop, tuple(cuts), loop and can_loop(schedule, start, stop, chosen))] * bool(
            cuts
        )
        stop = start
    return stages
