"""The `FamilyConverter` of CosyVoice2 and CosyVoice3."""

from __future__ import annotations

from speechrt_convert.cosyvoice import converter, drafts, seeded, speakers
from speechrt_convert.cosyvoice.export.huggingface import write_hf_folder
from speechrt_convert.cosyvoice.export.trtllm import write_trtllm_checkpoint
from speechrt_convert.cosyvoice.read_config import marker_file
from speechrt_convert.spec import DraftConverter, FamilyConverter

FAMILY = FamilyConverter(
    marker_file=marker_file,
    is_family=converter.is_family,
    wanted_files=converter.wanted_files,
    convert=converter.convert,
    write_seeded=seeded.write_named,
    seeded_revision=1,
    parts=converter.PARTS,
    speakers_file="spk2info.pt",
    read_speakers=speakers.read_speakers,
    exports={"huggingface": write_hf_folder, "tensorrt-llm": write_trtllm_checkpoint},
    drafts=DraftConverter(drafts.FILES, drafts.convert_draft, drafts.write_seeded),
)
