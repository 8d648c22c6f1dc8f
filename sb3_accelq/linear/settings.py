"""Attributes that are validated on assignment, because the kernels read them without checks."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Setting(Generic[T]):
    """A descriptor that stores `parse(name, value, *limits, **options)` for each assigned value.

    :param parse: converts the value, or raises `ValueError`
    :param limits: positional arguments of `parse`
    :param options: keyword arguments of `parse`
    """

    def __init__(self, parse: Callable[..., T], *limits: float, **options: bool) -> None:
        self.parse, self.limits, self.options = parse, limits, options

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self if instance is None else vars(instance)[self.name]  # type: ignore[return-value]

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self.name] = self.parse(self.name, value, *self.limits, **self.options)
