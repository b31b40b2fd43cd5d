"""Windows, bins and trials: rows that are each made from a range of another expression's rows.

Note [Groups]
    `sliding_window_view`, a `reshape` that splits time, and ``x[trials]`` all give an array with two axes
    of time. One counts the *groups*, and is the array's rows. The other counts the *lags* within a group.
    Such an array is a `Grouped` node, and its groups are seldom put together in memory:

    - What works frame by frame is done to the frames first, and the result is grouped again.
    - A selection of groups or lags is a selection of frames.
    - A reduction over the lags is a `Rolling` node. Its kernel sees each frame as it enters a window, and if
      windows overlap, once more as it leaves. A ring keeps the frames between the two, unless they are too
      many for ``videoarray.look-ahead``. Then a second decoder follows the first.
    - A reduction over the groups is one fold for each lag, and they all share one reading.
"""
