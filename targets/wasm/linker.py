"""Makes a module of one object. LLVM has already resolved its references, for data that starts at address 0."""

from __future__ import annotations

from dataclasses import dataclass

from ..llvm.object_formats import WASM
from ..llvm.relocations import LinkError
from ..llvm.wasm_sections import ImportKind, SectionId, encode_vector, read_imports, read_sections, write_sections

_MEMORY_IMPORT = encode_vector(b"__linear_memory") + bytes([ImportKind.MEMORY])
# A minimum of 0 pages, padded to the length of the limits of a shared memory, which the loader may put in its place.
_UNSHARED_LIMITS = b"\x00\x80\x80\x80\x00"


@dataclass(frozen=True)
class Linked:
    """`limits_offset` is where `code` states the limits of the memory that it imports."""

    code: bytes
    limits_offset: int
    data_pages: int
    table_size: int

    def stamped(self, stamp: bytes) -> bytes:
        """With a last section, by which the loader tells that the files belong together."""
        return self.code + bytes([SectionId.CUSTOM]) + encode_vector(encode_vector(b"stamp") + stamp)


def link(object_file: bytes) -> Linked:
    if undefined := WASM.undefined(bytearray(object_file)):
        raise LinkError(f"the code calls {', '.join(undefined)}, which nothing defines")
    sections = {number: contents for number, contents in read_sections(object_file) if number != SectionId.CUSTOM}
    before, _, after = sections[SectionId.IMPORT].partition(_MEMORY_IMPORT)
    limits_end = next(position for position in range(1, len(after)) if after[position] < 0x80) + 1
    sections[SectionId.IMPORT] = before + _MEMORY_IMPORT + _UNSHARED_LIMITS + after[limits_end:]
    code = write_sections(sections.items())
    sizes = {x.kind: x.minimum for x in read_imports(object_file)}
    limits_offset = code.index(_MEMORY_IMPORT) + len(_MEMORY_IMPORT)
    table_size = sizes[ImportKind.TABLE] + 1  # LLVM does not count the null function.
    return Linked(code, limits_offset, sizes[ImportKind.MEMORY], table_size)
