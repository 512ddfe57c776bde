"""Failures that the user can correct."""


class TunerError(ValueError):
    """Shown as one line, with no traceback. It names the value and the remedy."""


def printable(text: object) -> str:
    """One line that cannot steer a terminal: control characters are spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def one_line(error: BaseException) -> str:
    """An exception's type and last line, which is where Triton's compiler gives its reason."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    reason = lines[0] if "CUDA" in lines[0] or "HIP" in lines[0] else lines[-1]
    return f"{type(error).__name__}: {reason}"[:300]
