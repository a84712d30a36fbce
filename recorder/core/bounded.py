"""Keeps a cache from growing for as long as the job runs."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def put_bounded(cache: dict[_Key, _Value], key: _Key, value: _Value, limit: int) -> None:
    """Store an entry, first dropping the oldest if the cache already has `limit` of them."""
    if len(cache) >= limit:
        del cache[next(iter(cache))]
    cache[key] = value
