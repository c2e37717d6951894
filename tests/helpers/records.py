"""Changes stored files as damage would, and stored records as another release would have written them."""

import json

from speechrt.formats.records import write_record


def edit_record(path, without=(), **changes):
    """Rewrites a record with a seal that fits, unless `without` removes its checksums."""
    fields = {name: value for name, value in json.loads(path.read_text()).items() if name not in ("seal", *without)}
    fields |= changes
    write_record(path, fields.pop("format"), fields.pop("version"), fields)


def flip_bit(path, position=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    path.write_bytes(content)
