"""The coordination service's key-value store. Keys are write-once."""

from tensorflow.python.eager import context


def has_store() -> bool:
    return context.context().coordination_service is not None


def store_set(key: str, value: str) -> None:
    context.context().set_config_key_value(key, value)


def store_get(key: str, milliseconds: int) -> str:
    return context.context().get_config_key_value(key, milliseconds)
