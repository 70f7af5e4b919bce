"""Bilinear sampling by gathers.

TensorRT's grid sample would round each position as it scales it to -1..1, and cannot pick an image for
each point.
"""

from __future__ import annotations

import torch

from converter import Tensor


class Images:
    """A batch of images of shape (batch, channels, height, width), with zeros all around each."""

    def __init__(self, images: Tensor) -> None:
        self.batch, channels, self.height, self.width = images.shape
        self._blank = self.batch * self.height * self.width
        pixels = images.permute(0, 2, 3, 1).reshape(self._blank, channels)
        self._pixels = torch.cat([pixels, torch.zeros(1, channels, dtype=images.dtype)])

    def sample(self, image: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """The values at these places, which broadcast, in float32 and with the channels last."""
        rows, columns = _neighbours(y, self.height), _neighbours(x, self.width)
        corners = [
            self._read((image * self.height + row) * self.width + column, has_row & has_column)
            * (row_share * column_share).unsqueeze(-1)
            for row, has_row, row_share in rows
            for column, has_column, column_share in columns
        ]
        return sum(corners[1:], corners[0])

    def _read(self, index: Tensor, inside: Tensor) -> Tensor:
        net = index.net
        index = torch.where(inside, index, self._blank)
        layer = net.layer("gather", self._pixels, index, 0)
        return net.wrap(layer.get_output(0), (*index.shape, self._pixels.shape[1])).to(torch.float32)


def _neighbours(place: Tensor, size: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For the pixel on each side along one axis: its index, whether it exists, and its weight."""
    place = torch.where((place <= -1) | (place >= size), -2.0, place)  # so that it fits an integer
    floor = place.floor()
    low, share = floor.to(torch.int32), place - floor
    return [(i, (i >= 0) & (i < size), weight) for i, weight in ((low, 1 - share), (low + 1, share))]
