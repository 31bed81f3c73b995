"""Any Arrow type gives pyarrow's values and dtype, or a refusal that names the column and type."""

import dataclasses
import decimal
import math
import random

import numpy as np
import pytest

from dtensor_input import IndexedDataset
from tests.sources.indexed.helpers import columns_of

pa = pytest.importorskip("pyarrow")


def unchanged(example, rng):
    return example


both_paths = pytest.mark.parametrize("transform", [None, unchanged], ids=["batch", "examples"])


@dataclasses.dataclass
class Generated:
    array: object
    rows: list  # as they were put in, with tensors nested and a map as a list of pairs
    dtype: object  # a name, a dict of them, or None where no tensor can hold the type
    fixed: tuple = ()  # a row's sizes, with None where the type leaves one open


LEAVES = [
    (pa.int8(), "int8", [-128, 0, 127]),
    (pa.uint16(), "uint16", [0, 65535]),
    (pa.int32(), "int32", [16777217, -(2**31)]),
    (pa.int64(), "int64", [2**53 + 1, -(2**63)]),
    (pa.uint64(), "uint64", [2**64 - 1, 1]),
    (pa.float32(), "float32", [0.5, math.inf]),
    (pa.float64(), "float64", [1e300, 0.1]),
    (pa.bool_(), "bool", [True, False]),
    (pa.string(), "object", [b"", "é".encode(), b"a\0"]),
    (pa.large_binary(), "object", [b"\xff\0", b""]),
    (pa.binary(2), "object", [b"a\0", b"\0\0"]),
    (pa.timestamp("s"), None, [0, 2**40]),
    (pa.date32(), None, [1, 2]),
    (pa.duration("ns"), None, [1, 2**62]),
    (pa.decimal128(20, 2), None, [decimal.Decimal("1.25")]),
]
LISTS = [pa.ListArray, pa.LargeListArray]
if int(pa.__version__.split(".")[0]) >= 16:
    LEAVES.append((pa.string_view(), "object", [b"longer than twelve bytes", b""]))
    LISTS += [pa.ListViewArray, pa.LargeListViewArray]


def generate(types, values, count, depth, even=False):
    """`types` draws the type and `values` the rest. `even` rows can be the items of one array."""
    kinds = ["list", "list", "fixed", "struct", "map", "tensor", "dictionary", "runs"]
    kind = types.choice(kinds) if depth else "leaf"
    if kind in ("leaf", "dictionary", "runs"):
        type_, dtype, choices = types.choice(LEAVES)
        places = sorted(values.choices(range(len(choices)), k=count))
        rows = [choices[place] for place in places]
        if kind == "dictionary":
            indices = pa.array(places, pa.int8())
            array = pa.DictionaryArray.from_arrays(indices, pa.array(choices, type_))
        elif kind == "runs":
            ends = pa.array(range(1, count + 1), pa.int32())
            kind = pa.run_end_encoded(pa.int32(), type_)
            children = [ends, pa.array(rows, type_)]
            array = pa.RunEndEncodedArray.from_buffers(kind, count, [None], children=children)
        else:
            array = pa.array(rows, type_)
        return Generated(array, rows, dtype)
    if kind == "tensor":
        type_, dtype, choices = types.choice(LEAVES[:7])
        rows = [[values.choices(choices, k=3) for _ in range(2)] for _ in range(count)]
        storage = pa.array([a + b for a, b in rows], pa.list_(type_, 6))
        array = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(type_, [2, 3]), storage)
        return Generated(array, rows, dtype, (2, 3))
    if kind == "struct":
        a, b = (generate(types, values, count, depth - 1, even) for _ in "ab")
        array = pa.StructArray.from_arrays([a.array, b.array], ["a", "b"])
        rows = [{"a": x, "b": y} for x, y in zip(a.rows, b.rows, strict=True)]
        return Generated(array, rows, a.dtype and b.dtype and {"a": a.dtype, "b": b.dtype})

    size = types.randint(1, 3)
    lengths = [size if even or kind == "fixed" else values.randint(0, 2) for _ in range(count)]
    bounds = [0, *np.cumsum(lengths).tolist()]
    if kind == "map":
        keys, items = (generate(types, values, bounds[-1], 0) for _ in "kv")
        array = pa.MapArray.from_arrays(pa.array(bounds, pa.int32()), keys.array, items.array)
        flat = list(map(list, zip(keys.rows, items.rows, strict=True)))
        dtype, fixed = keys.dtype if keys.dtype == items.dtype else "any exact", (None, 2)
    else:
        items = generate(types, values, bounds[-1], depth - 1, even=True)
        flat, dtype = items.rows, None if isinstance(items.dtype, dict) else items.dtype
        fixed, maker = (size if kind == "fixed" else None, *items.fixed), types.choice(LISTS)
        if kind == "fixed":
            list_type = pa.list_(items.array.type, size)
            array = pa.Array.from_buffers(list_type, count, [None], children=[items.array])
        elif "View" in maker.__name__:
            array = maker.from_arrays(bounds[:-1], lengths, items.array)
        else:
            array = maker.from_arrays(bounds, items.array)
    rows = [flat[start : start + n] for start, n in zip(bounds, lengths, strict=False)]
    return Generated(array, rows, dtype, fixed)


def as_columns(rows):
    if not isinstance(rows[0], dict):
        return rows
    return {key: as_columns([row[key] for row in rows]) for key in rows[0]}


def same_dtypes(found, wanted):
    if isinstance(wanted, dict):
        return all(same_dtypes(found[key], wanted[key]) for key in wanted)
    return wanted in (found, "any exact")


def test_generated_types():
    delivered = refused = 0
    for seed in range(300):
        values, depth = random.Random(-seed), seed % 4
        parts = [generate(random.Random(seed), values, count, depth) for count in (4, 1, 5)]
        column = pa.chunked_array([part.array[1:] for part in parts])
        rows = [row for part in parts for row in part.rows[1:]]
        order = values.sample(range(len(rows)), len(rows))
        # A transform may convert what no tensor holds, so its refusal is not by the Arrow type.
        transform = unchanged if seed % 3 == 0 and parts[0].dtype else None
        transform = None if "map" in str(column.type) else transform
        try:
            dataset = IndexedDataset(pa.table({"x": column}), sampler=order, transform=transform)
            found, dtypes = columns_of(dataset, 2, padded=True)
        except (TypeError, ValueError) as error:
            assert not parts[0].dtype or "any exact" in str(parts[0].dtype), (seed, column.type)
            assert "['x']" in str(error) and "has the Arrow type" in str(error), (seed, column.type)
            refused += 1
        else:
            assert found["x"] == as_columns([rows[at] for at in order]), (seed, column.type)
            assert same_dtypes(dtypes["x"], parts[0].dtype), (seed, column.type)
            delivered += 1
    assert delivered > 150 and refused > 30


def read(column, size=2, **options):
    values, dtypes = columns_of(
        IndexedDataset(pa.table({"x": column}), **options), size, padded=True
    )
    return values["x"], dtypes["x"]


def test_a_map_is_exact_or_refused():
    pairs = [[(16777217, 0.5)], []]
    found = read(pa.array(pairs, pa.map_(pa.int32(), pa.float64())))
    assert found == ([[[16777217, 0.5]], []], "float64")
    with pytest.raises(
        TypeError, match=r"\['x'\] has the Arrow type map<int64, double>.*two lists"
    ):
        read(pa.array(pairs, pa.map_(pa.int64(), pa.float64())))


@pytest.mark.parametrize(
    ("column", "advice"),
    [
        (pa.array([0, 2**40], pa.timestamp("s")), r"timestamp\[s\].*Cast timestamp\[s\] to int64"),
        (pa.array([[1], [2]], pa.list_(pa.date32())), r"Cast date32\[day\] to int32"),
        (pa.array([decimal.Decimal("1.5")] * 2), "decimal128.*to float64"),
        (pa.array([[{"a": 1}], []]), "list<item: struct<a: int64>>.*struct of lists"),
    ],
    ids=["timestamp", "dates", "decimal", "structs"],
)
def test_a_refusal_gives_the_cast_that_helps(column, advice):
    with pytest.raises(TypeError, match=rf"\['x'\] has the Arrow type .*{advice}"):
        read(column)


def test_a_transform_may_convert_what_no_tensor_holds():
    def year(example, rng):
        return {"x": example["x"].year}

    assert read(pa.array([0, 10**9], pa.timestamp("s")), transform=year)[0] == [1970, 2001]
    with pytest.raises(ValueError, match=r"'x' has the Arrow type timestamp.*to int64"):
        read(pa.array([0, 2**40], pa.timestamp("s")), transform=year)


@both_paths
@pytest.mark.parametrize("counts", [(0, 0, 1, 2), (2, 1, 0, 0), (0, 2, 0, 1), (0, 0, 0, 0)])
@pytest.mark.parametrize("kind", ["open", "list", "bools", "list of lists"])
def test_an_empty_row_has_the_shape_that_its_type_gives(mesh, kind, counts, transform):
    datasets = pytest.importorskip("datasets")
    from dtensor_input import DTensorDataset, to_numpy

    feature, shape = {
        "open": (datasets.Array2D((None, 4), "float32"), (4,)),
        "bools": (datasets.Array2D((None, 4), "bool"), (4,)),
        "list": (datasets.Sequence(datasets.Array2D((2, 3), "float32")), (2, 3)),
        "list of lists": (datasets.Sequence(datasets.Sequence(datasets.Value("int8"), 4)), (4,)),
    }[kind]
    rows = [np.ones((n, *shape), bool if kind == "bools" else "i1").tolist() for n in counts]
    data = datasets.Dataset.from_dict({"x": rows}, datasets.Features(x=feature))
    data = IndexedDataset(data, transform=transform)
    options = {"global_batch_size": 2, "batch_dim": "model", "padding_values": 0}
    with DTensorDataset(data, mesh=mesh, **options) as dataset:
        batches = [to_numpy(batch["x"]) for batch in dataset]
    assert [b.shape for b in batches] == [(2, max(counts[i : i + 2]), *shape) for i in (0, 2)]
    assert [row.sum() for b in batches for row in b] == [n * math.prod(shape) for n in counts]
