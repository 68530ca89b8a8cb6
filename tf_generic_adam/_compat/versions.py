"""Tells releases apart, where a private name differs between them."""


def at_least(version: str, major: int, minor: int) -> bool:
    return tuple(map(int, version.split(".")[:2])) >= (major, minor)
