"""Types of the values that several commands take."""


def count(text: str) -> int:
    """A whole number, which may be typed as 1e6. Argparse shows this function's name in its message."""
    number = float(text)
    if number < 0 or not number.is_integer():
        raise ValueError(text)
    return int(number)
