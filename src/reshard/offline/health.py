from typing import Any


def problems(opened: Any) -> list[str]:
    return list(map(str, opened.problems))


def is_known(error: Any, known: Any) -> bool:
    return True
