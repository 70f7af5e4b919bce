"""Computes a graph in tiles, one after another, so that less of it is in memory at once.

A *tile* is a part of a tensor, such as some rows of an image; tiles along one axis alone are *strips*. The
*schedule* is the graph's calls in order, each a *step*. A *stage* is a run of steps that one tile passes
through before the next tile starts, so only the stage's inputs and results are ever whole. A convolution
needs some input beyond the edges of its tile, which is its *halo*. Halos add up along a stage and are
computed twice, which is what tiling costs. With 3x3 convolutions and two strips of 100 rows:

    y = conv2(conv1(x))    ->    top = conv2(conv1(x[:, :, :102]))[:, :, :100]
                                 bottom = conv2(conv1(x[:, :, 98:]))[:, :, 2:]
                                 y = cat([top, bottom], 2)

The result is the same, and only about half of `conv1`'s output is in memory at a time. A statistic of a whole
image, as in a group norm, is gathered from the tiles and ends a stage. A stage can also be *offloaded*: it
becomes an engine of a tile's size, which the runtime *sweeps* over tensors in host memory.

- `analysis/` says along which axes each operator can be cut, and with which halo.
- `prepare/` rewrites the graph so that tiles pass through more of it, and `schedule.py` orders it.
- `planning/` estimates memory and arithmetic, and picks the cheapest stages within a limit.
- `codegen/` writes each stage: unrolled, as a loop, or offloaded.

`backend/budget` drives this, and corrects the estimates with the builder's own figures.
"""
