"""The plain-valued arguments of DTensorDataset, checked once."""

import dataclasses
from typing import Any

from ..core.errors import check_bool, check_choice, check_int, check_seconds

DEFAULT_PREFETCH = 2
_AUTOTUNE = -1


@dataclasses.dataclass(frozen=True)
class Options:
    global_batch_size: int
    already_batched: bool
    batch_dim: str | None
    prefetch: int
    pads_last_batch: bool
    padding_values: Any
    pad_to_multiple_of: int
    pads_left: bool
    timeout: float
    check_data: bool

    @classmethod
    def checked(
        cls,
        global_batch_size: int,
        dataset_already_batched: bool,
        batch_dim: str | None,
        prefetch: int | None,
        last_batch: str,
        padding_values: Any,
        pad_to_multiple_of: int,
        padding_side: str,
        timeout: float,
        check_data: bool,
    ) -> "Options":
        check_choice("last_batch", last_batch, ("drop", "pad"))
        check_choice("padding_side", padding_side, ("right", "left"))
        if batch_dim is not None and not isinstance(batch_dim, str):
            raise TypeError(f"batch_dim must be the name of a mesh dimension, got {batch_dim!r}.")
        if dataset_already_batched not in (True, False, None):
            raise TypeError(
                f"dataset_already_batched must be True or False, got {dataset_already_batched!r}."
            )
        if prefetch is None or prefetch == _AUTOTUNE:
            prefetch = DEFAULT_PREFETCH
        multiple = check_int("pad_to_multiple_of", pad_to_multiple_of, 1)
        if multiple > 1 and padding_values is None:
            raise ValueError(
                f"pad_to_multiple_of={multiple} pads nothing without padding_values; give both."
            )
        return cls(
            global_batch_size=check_int("global_batch_size", global_batch_size, 1),
            already_batched=bool(dataset_already_batched),
            batch_dim=batch_dim or None,
            prefetch=check_int("prefetch", prefetch, 0),
            pads_last_batch=last_batch == "pad",
            padding_values=padding_values,
            pad_to_multiple_of=multiple,
            pads_left=padding_side == "left",
            timeout=check_seconds("timeout", timeout),
            check_data=check_bool("check_data", check_data),
        )
