"""Times and amounts, as a report says them."""


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}" if seconds < 100 else f"{seconds:.0f} s"


def amount(number: float, unit: str) -> str:
    """To three digits, in powers of 1000."""
    power = next((n for n in range(5) if abs(number) < 999.5 * 1000**n), 5)
    return f"{number / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}".rstrip()
