"""What is done to a right artifact. A change is a function from the inputs and one output to the changed output."""

import numpy as np
from gate_cases.harm import by_channel


def channel_of(head, y, channel):
    """A view of one channel."""
    if head.kind == "classes":
        return y
    if head.axis is None or head.kind == "top":
        cells = y[0].size if len(y) else 1
        return y[(slice(None), *np.unravel_index(channel % cells, y.shape[1:]))] if len(y) else y
    return np.moveaxis(y, head.axis, 0)[channel % head.channels]


def spoil(head, view, size, random):
    if view.dtype.kind == "f":
        view[...] = view + size * random.standard_normal(view.shape)
    else:
        view[...] = ~view if view.dtype == bool else (view + 1) % head.channels


def length_of(inputs):
    x = inputs["x"]
    return x.shape[-1] if x.ndim == 4 or (x.ndim == 2 and x.dtype.kind == "i") else x.shape[1] if x.ndim == 3 else 0


def spreads_of(head, usual):
    values = np.concatenate([by_channel(head, each) for each in usual]).astype(np.float64)
    values[values == np.float32(head.fill)] = np.nan
    return np.nanstd(values, 0), np.nanmean(values, 0)


def exact_fault(random, head, usual):
    """A name and a change. Most touch one channel, often the smallest, and some only on inputs unlike the samples."""
    spreads, means = spreads_of(head, usual)
    channel = int(spreads.argmin() if random.random() < 0.5 else random.integers(len(spreads)))
    size, longest = (
        (spreads[channel] + abs(means[channel])) * 10 ** random.uniform(-1.5, 0),
        random.choice((20, 70, 512)),
    )
    conditions = {
        "always": lambda inputs: True,
        "on long inputs": lambda inputs: length_of(inputs) > longest,
        "at length one": lambda inputs: length_of(inputs) == 1,
        "in batches": lambda inputs: len(inputs["x"]) > 3,
        "on loud inputs": lambda inputs: inputs["x"].dtype.kind == "f" and np.abs(inputs["x"]).max(initial=0) > 40,
        "on silence": lambda inputs: not inputs["x"].any(),
        "on large integers": lambda inputs: inputs["x"].dtype.kind == "i" and inputs["x"].max(initial=0) > 2**24,
    }
    when = str(random.choice([*conditions, *["always"] * 5]))
    what = str(random.choice(("frozen", "noisy", "shifted", "swapped", "last row", "padding", "stale")))
    earlier = {}

    def change(inputs, y):
        if not conditions[when](inputs) or not y.size:
            return y
        view = channel_of(head, y, channel)
        if what == "frozen":
            view[...] = means[channel]
        elif what == "shifted" and y.dtype.kind == "f":
            view += size
        elif what == "swapped":
            view[...] = channel_of(head, y, channel + 1)
        elif what == "padding":
            if "mask" in inputs and head.per_position:
                view[inputs["mask"] == 0] = 0
        elif what == "stale":
            view[...], earlier[view.shape] = earlier.get(view.shape, view), view.copy()
        else:
            spoil(head, view[-1:] if what == "last row" else view, size, random)
        return y

    return f"{what} {when}", change


def lossy_change(random, head, usual):
    """From far too much to next to nothing, so that both harmful and sound artifacts come of it."""
    spreads, means = spreads_of(head, usual)
    channel = int(spreads.argmin() if random.random() < 0.5 else random.integers(len(spreads)))
    share = 10 ** (-(random.uniform(0, 36) if random.random() < 0.55 else random.uniform(36, 85)) / 20)
    what = str(random.choice(("noise", "noise", "channel", "channel", "bias", "steps", "rows", "padding", "clip")))

    def change(inputs, y):
        views = [(channel_of(head, y, each), each) for each in range(len(spreads))] if y.size else []
        for view, each in views if what in ("noise", "steps", "rows") else views[channel : channel + 1]:
            if y.dtype.kind != "f":
                flipped = view.copy()
                spoil(head, flipped, 0, random)
                view[...] = np.where(random.random(view.shape) < share**1.5, flipped, view)
                continue
            size, is_fill = share * spreads[each], view == np.float32(head.fill)
            if what == "steps":
                changed = np.round(view.astype(np.float64) / (3.5 * size)) * 3.5 * size
            elif what == "bias":
                changed = view + size
            elif what == "clip":
                changed = np.minimum(view, means[each] + spreads[each] * -np.log10(share) * 1.5)
            elif what == "padding":
                hidden = inputs["mask"] == 0 if "mask" in inputs and head.per_position else False
                changed, is_fill = np.where(hidden, 0, view), False
            else:
                is_hit = random.random(view.shape) < (0.1 if what == "rows" else 1)
                changed = view + is_hit * size * random.standard_normal(view.shape) * (3 if what == "rows" else 1)
            view[...] = np.where(is_fill, view, changed)
        return y

    return f"{what} at {-20 * np.log10(share):.0f} dB", change
