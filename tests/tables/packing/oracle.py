"""Packing done slowly, token by token. A row is a list of pieces, and a piece a list of tokens."""

import itertools

import numpy as np


def numbered(lengths):
    """Documents whose tokens are 1, 2, 3, ... through all of them."""
    return np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])


def closed(documents, eos):
    return [[*map(int, each), *([] if eos is None else [eos])] for each in documents if len(each)]


def split(documents, length, overlap=0, eos=None):
    stream = [(at, token) for at, each in enumerate(closed(documents, eos)) for token in each]
    rows, start = [], 0
    while not rows or start + overlap < len(stream):
        groups = itertools.groupby(stream[start : start + length], lambda pair: pair[0])
        rows.append([[token for _, token in group] for _, group in groups])
        start += length - overlap
    return rows


def items(documents, length, eos, overlong):
    stop = 1 if overlong == "truncate" else None
    return [
        each[start : start + length]
        for each in closed(documents, eos)
        for start in range(0, len(each), length)[:stop]
    ]


def best_fit_totals(sizes, length):
    """How full the rows get, which does not depend on how ties are broken."""
    totals = []
    for size in sorted(sizes, reverse=True):
        fitting = [total for total in totals if total + size <= length]
        if fitting:
            totals[totals.index(max(fitting))] += size
        else:
            totals.append(size)
    return sorted(totals)


def laid_out(pieces, length, padding=0):
    spare = length - sum(map(len, pieces))
    return {
        "tokens": [token for piece in pieces for token in piece] + [padding] * spare,
        "segment_ids": [at for at, piece in enumerate(pieces, 1) for _ in piece] + [0] * spare,
        "positions": [at for piece in pieces for at in range(len(piece))] + [0] * spare,
    }


def pieces_of(row, column="tokens"):
    ids = np.asarray(row["segment_ids"])
    return [np.asarray(row[column])[ids == at].tolist() for at in range(1, ids.max() + 1)]


def as_lists(rows):
    return [{key: values.tolist() for key, values in row.items()} for row in rows]
