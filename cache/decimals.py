"""Recognises the errors that a decimal column causes in code that expects floats."""

import re

# NumPy and pandas hold decimals as Python objects, and most libraries complain of those.
_OBJECTS = re.compile(
    r"numpy\.object_|dtype\('O'\)|dtype object|ufunc '\w+' not supported for the input types|dtypes (for data )?must be"
)
_FIX = "Cast such a column in the query, as in price::double as price."


def decimal_hint(error: str) -> str:
    """Give advice on an error's type and message, as sentences with a leading space, or nothing if none fits."""
    if re.search(r"decimal\.Decimal|'Decimal'|\bdecimal(128|256)\(", error):
        return f" A NUMBER or DECIMAL column with a scale reaches your code as Decimal objects. {_FIX}"
    if _OBJECTS.search(error):
        return f" The cause may be a NUMBER or DECIMAL column, which reaches your code as Decimal objects. {_FIX}"
    return ""
