"""Where to clip an activation so that int8 loses least, from one pass over the calibration data."""

from __future__ import annotations

import torch

_BINS = 2048
_CANDIDATES = 100
#: New data is now and then larger than any that calibration saw: by each factor, with this chance. Rounding
#: costs little more on a wider grid, and clipping costs much, so this leaves headroom where the largest
#: values matter.
_GROWTH = {1.0: 0.9, 1.4: 0.08, 2.0: 0.02}


class Histogram:
    """Counts of magnitudes. When a larger one arrives, the range doubles and neighbouring bins merge."""

    def __init__(self) -> None:
        self._counts = torch.zeros(_BINS, dtype=torch.float64)
        self._top = self.peak = 0.0

    def add(self, tensor: torch.Tensor, peak: float) -> None:
        """Count the finite values of `tensor`, whose largest magnitude is `peak`."""
        if peak == 0:
            return
        self.peak, self._top = max(self.peak, peak), self._top or peak
        while self._top < peak:
            merged = self._counts.reshape(-1, 2).sum(1)
            self._counts, self._top = torch.cat([merged, torch.zeros_like(merged)]), self._top * 2
        self._counts += torch.histc(tensor.abs().nan_to_num(0, 0), _BINS, 0, self._top)

    def threshold(self, steps: int) -> float:
        """The clipping point with the least expected squared error, for a range of this many steps."""
        if self.peak == 0:
            return 0.0
        # The first bin holds the zeros, which are exact at any scale.
        sizes, counts = (
            (torch.arange(1, _BINS, dtype=torch.float64) + 0.5) * self._top / _BINS,
            self._counts[1:],
        )
        clips = torch.arange(_CANDIDATES, 0, -1, dtype=torch.float64)[:, None] / _CANDIDATES * self.peak
        clips = torch.cat([clips[: _CANDIDATES // 2] * max(_GROWTH), clips])

        def errors(sizes: torch.Tensor) -> torch.Tensor:
            rounding = torch.minimum((clips / steps) ** 2 / 12, sizes**2)
            return torch.where(sizes > clips, (sizes - clips) ** 2, rounding) @ counts

        expected = torch.stack([chance * errors(sizes * factor) for factor, chance in _GROWTH.items()]).sum(0)
        return float(clips[expected.argmin()])
