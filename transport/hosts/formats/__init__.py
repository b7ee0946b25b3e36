"""The formats of hosts' settings. Each module edits text in place and leaves the rest as it is.

Each has the same three functions. A `Place` is the keys and list positions that lead to a value.

    load(text)                 the plain data; raises ValueError
    put(text, place, value)    replaces the value, or adds it to a parent that exists
    remove(text, place)
"""

Place = tuple[str | int, ...]
