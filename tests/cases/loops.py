"""Loops as people write them. Each becomes a loop in the engine."""

from __future__ import annotations

import torch
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan

from .case import Case, Net, registry

CASES, case = registry()


def _over_tokens(fn, model=None, **options) -> Case:
    model = model or Net(fn, cell=nn.GRUCell(4, 4), lstm=nn.LSTMCell(4, 4), layer=nn.Linear(4, 4))
    more = tuple((torch.randn(2, length, 4),) for length in (1, 2, 40))
    return Case(model, (torch.randn(2, 7, 4),), (((2, 1, 4), (2, 40, 4)),), more, options)


def _on_values(fn, model=None, **options) -> Case:
    more = tuple((size * torch.randn(2, 4),) for size in (0.01, 3, 500))
    return Case(model or Net(fn, layer=nn.Linear(4, 4)), (20 * torch.randn(2, 4),), None, more, options)


@case
def state_that_starts_as_none():
    def fn(m, x):
        state, outputs = None, []
        for token in x.unbind(1):
            state = m.lstm(token, state)
            outputs.append(state[0][:, None])
        return torch.cat(outputs, 1), state[1]

    return _over_tokens(fn)


@case
def viterbi_walks_its_list_back():
    def fn(m, x):
        score, pointers = x[:, 0], []
        for t in range(1, x.shape[1]):
            score, best = (score[:, :, None] + m.layer.weight + x[:, t, None]).max(1)
            pointers.append(best)
        path = [score.argmax(1)]
        for best in reversed(pointers):
            path.append(best.gather(1, path[-1][:, None])[:, 0])
        return torch.stack(path[::-1], 1)

    return _over_tokens(fn)


@case
def buffer_filled_backwards():
    def fn(m, x):
        out, total = torch.zeros_like(x), 0
        for t in reversed(range(x.size(1))):
            total = 0.9 * total + m.layer(x[:, t])
            out[:, t] = total
        return out

    return _over_tokens(fn)


@case
def enumerated_with_a_branch_on_the_trip():
    def fn(m, x):
        total = x.new_zeros(2, 4)
        for index, token in enumerate(x.transpose(0, 1)):
            if index % 2:
                continue
            total += m.layer(token) / (index + 1)
        return total

    return _over_tokens(fn)


@case
def nested_over_two_sizes():
    def fn(m, x):
        total = x.new_zeros(2, 4)
        for i in range(x.shape[1]):
            for j in range(x.shape[1]):
                total = 0.5 * total + (x[:, i] * x[:, j]).tanh()
        return total

    made = _over_tokens(fn)
    made.more_inputs = made.more_inputs[:2]
    made.dynamic = (((2, 1, 4), (2, 20, 4)),)
    return made


@case
def prefix_products_by_associative_scan():
    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    made = _over_tokens(
        lambda m, x: associative_scan(combine, (x.sigmoid(), m.layer(x)), 1, combine_mode="generic")[1]
    )
    made.more_inputs, made.dynamic = made.more_inputs[1:], (((2, 2, 4), (2, 40, 4)),)
    return made


@case
def counter_that_is_used_afterwards():
    def fn(m, x):
        halvings = 0
        while x.norm() > 1:
            x, halvings = x / 2, halvings + 1
        return m.layer(x) * halvings

    return _on_values(fn)


@case
def return_from_within():
    def fn(m, x):
        for step in range(12):
            x = x / 2 + 0.01 * m.layer(x).tanh()
            if x.abs().max() < 0.1:
                return x + step
        return -x

    return _on_values(fn)


@case
def list_that_only_max_length_bounds():
    def fn(m, x):
        seen = [x]
        while x.abs().max() > 1:
            x = x / 3
            seen.append(m.layer(x))
        return torch.stack(seen)

    return _on_values(fn, max_length=10)


class _Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        state, outputs = torch.zeros(2, 4), []
        for t in range(x.size(1)):
            state = torch.tanh(self.layer(state) + x[:, t])
            outputs.append(state)
        return torch.stack(outputs, 1)


@case
def scripted_for():
    return _over_tokens(None, torch.jit.script(_Recurrent()))


class _Shrinking(_Recurrent):
    def forward(self, x):
        while bool(x.abs().max() > 1):
            x = x / 2 + 0.01 * self.layer(x).tanh()
        return x


@case
def scripted_while():
    return _on_values(None, torch.jit.script(_Shrinking()))
