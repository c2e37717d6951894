"""VoxCPM2's `FamilyConverter`."""

from __future__ import annotations

from speechrt_convert.latent import files
from speechrt_convert.spec import FamilyConverter
from speechrt_convert.voxcpm import converter, seeded

FAMILY = FamilyConverter(
    marker_file=lambda family: files.CONFIG,
    is_family=converter.is_family,
    wanted_files=converter.wanted_files,
    convert=converter.convert,
    write_seeded=seeded.write_named,
    seeded_revision=1,
    parts=converter.PARTS,
)
