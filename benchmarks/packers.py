"""Corpora for the packing benchmark, and the other libraries' packers, each at its best."""

import struct
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

LENGTH, BATCH = 2048, 32
EOS = 50_000
Batches = Iterator[Mapping[str, Any]]


def document_lengths(count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(6, 1, count).clip(1, LENGTH).astype(np.int32)


def make_documents(count: int, seed: int) -> list[np.ndarray]:
    """Each counts up from a random token and ends in EOS, so that any piece can be checked."""
    lengths = document_lengths(count, seed)
    firsts = np.random.default_rng(seed).integers(1, EOS - LENGTH, count)
    documents = [np.arange(a, a + n, dtype=np.int32) for a, n in zip(firsts, lengths, strict=True)]
    for document in documents:
        document[-1] = EOS
    return documents


def check(batch: Mapping[str, Any], whole: bool) -> None:
    """That a batch holds true pieces of documents (`whole` ones), with their positions."""
    tokens, positions = np.asarray(batch["tokens"]), np.asarray(batch["positions"])
    assert tokens.shape == (BATCH, LENGTH) and (tokens > 0).mean() > 0.9
    before, after = tokens[:, :-1], tokens[:, 1:]
    within = (before > 0) & (before != EOS)
    assert ((after == before + 1) | (after == EOS))[within].all()
    assert np.array_equal(positions[:, 1:], np.where(within, positions[:, :-1] + 1, 0))
    assert not whole or np.isin(tokens[:, -1], (0, EOS)).all()


def write_megatron(prefix: Path, lengths: np.ndarray, tokens: np.ndarray | None = None) -> Path:
    """Without `tokens`, the .bin is a sparse file of zeros."""
    ends = lengths.cumsum(dtype=np.int64)
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(lengths) + 1))
        for array in (lengths.astype("<i4"), (ends - lengths) * 2, np.arange(len(lengths) + 1)):
            array.tofile(file)
    with prefix.with_suffix(".bin").open("wb") as file:
        if tokens is not None:
            tokens.astype("<u2").tofile(file)
        file.truncate(int(ends[-1]) * 2)
    return prefix


def _as_example(tokens: np.ndarray) -> dict[str, np.ndarray]:
    return {"tokens": tokens}


def grain_rows(documents: Any, packer: str, bins: int) -> Any:
    import grain

    # Its default of 16 reading threads only fights over the interpreter here.
    rows = documents.map(_as_example).to_iter_dataset(grain.ReadOptions(0, 0))
    options = {"num_packing_bins": bins} if "Fit" in packer else {}
    return getattr(grain.experimental, packer)(rows, length_struct={"tokens": LENGTH}, **options)


def grain_batches(
    corpora: Sequence[list[np.ndarray]], weights: Sequence[float], packer: str, workers: int
) -> Batches:
    import grain

    sources = [grain.MapDataset.source(each).shuffle(0).repeat() for each in corpora]
    batches = grain_rows(grain.MapDataset.mix(sources, weights), packer, BATCH).batch(BATCH)
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers))
    for batch in batches:
        yield {"tokens": batch["tokens"], "positions": batch["tokens_positions"]}


def megatron_batches(prefixes: Sequence[Path], weights: Sequence[float], workers: int) -> Batches:
    with warnings.catch_warnings(action="ignore"):  # about the GPU libraries that it would like
        import torch
        from megatron.core.datasets import blended_megatron_dataset_builder as builder
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=(list(map(str, prefixes)), list(weights)),
        split="1,0,0",
        tokenizer=types.SimpleNamespace(
            eod=EOS, eos=EOS, pad=0, vocab_size=EOS + 1, unique_identifiers={}
        ),
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    sizes = [200_000, 0, 0]
    rows = builder.BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[0]
    torch.set_num_threads(1)
    for batch in torch.utils.data.DataLoader(rows, BATCH, num_workers=workers):
        yield {"tokens": batch["tokens"], "positions": batch["position_ids"]}


def grain_fill(documents: list[np.ndarray], bins: int) -> float:
    import grain

    rows = grain_rows(grain.MapDataset.source(documents), "BestFitPackIterDataset", bins)
    return float(np.mean([np.mean(row["tokens"] > 0) for row in rows]))


def trl_pack(dataset: Any) -> Any:
    """All documents in one batch, where its best fit is at its best."""
    from trl.data_utils import pack_dataset

    return pack_dataset(dataset, LENGTH, "bfd", {"batch_size": None, "keep_in_memory": True})
