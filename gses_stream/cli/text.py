"""Keeps a dataset's names from steering the terminal."""


def printable(text: object) -> str:
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in str(text))
