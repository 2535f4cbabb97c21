"""The container that AVIF and HEIC share (ISO/IEC 14496-12 and 23008-12)."""

from collections import defaultdict
from collections.abc import Iterator

from sircplus.images import limits

# Boxes that hold boxes, with the bytes that precede the first.
_PARENTS = {b"meta": 4} | dict.fromkeys([b"iprp", b"moov", b"trak", b"mdia", b"minf", b"stbl"], 0)


class Fields:
    """Reads big-endian numbers one after the other."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._bit = data, 0

    def bits(self, count: int) -> int:
        """The next `count` bits."""
        first, self._bit = self._bit // 8, self._bit + count
        last = -(-self._bit // 8)
        if last > len(self._data):
            raise ValueError("a header ends early")
        return int.from_bytes(self._data[first:last]) >> -self._bit % 8 & (1 << count) - 1

    def version(self) -> int:
        """The version at the start of a box. Its flags are passed over."""
        return self.bits(32) >> 24


class Container:
    """A file's items: their types, places and properties, and what each is made of."""

    def __init__(self, data: bytes) -> None:
        self._file = memoryview(data)
        self._parts = 0
        self._found: dict[bytes, list[memoryview]] = defaultdict(list)
        self._collect(self._file)
        self.types = dict(self._types())
        self.places = dict(self._places())
        self.properties = dict(self._properties())
        self.sources = self._sources()

    def count_parts(self, count: int = 1) -> None:
        """Count towards the limit on everything in the file that repeats."""
        self._parts += count
        limits.check("heif-parts", self._parts)

    def primary_items(self) -> Iterator[int]:
        """The main picture, and its tiles, layers and alpha as often as each is used."""
        pending = [f.bits(32 if f.version() else 16) for f in map(Fields, self._found[b"pitm"])]
        count = 0
        while pending:
            yield (item := pending.pop())
            count += len(self.sources[item])
            limits.check("heif-tiles", count)
            pending += self.sources[item]

    def first_frames(self, codec: bytes) -> Iterator[memoryview]:
        """The first sample of each track that is coded with `codec`."""
        frames = 0
        for table in self._found[b"stbl"]:
            boxes = dict(self._boxes(table))
            sizes = Fields(boxes[b"stsz"][4:])
            common, count = sizes.bits(32), sizes.bits(32)
            width = 64 if b"co64" in boxes else 32
            chunks = Fields(boxes[b"co64" if width == 64 else b"stco"][4:])
            chunk_count = chunks.bits(32)
            runs = Fields(boxes[b"stsc"][4:])
            self.count_parts(run_count := runs.bits(32))
            most = max((runs.bits(96) >> 32 & 0xFFFFFFFF for _ in range(run_count)), default=0)
            # With one size for all samples, the chunks alone say how many there are.
            frames += max(count, chunk_count, chunk_count * most if common else 0)
            limits.check("heif-frames", frames)
            if chunk_count and codec in dict(self._boxes(boxes[b"stsd"][8:])):
                yield self._file[chunks.bits(width) :][: common or sizes.bits(32)]

    def _boxes(self, data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
        while len(data) >= 8:
            self.count_parts()
            size, header = int.from_bytes(data[:4]) or len(data), 8
            if size == 1:
                size, header = int.from_bytes(data[8:16]), 16
            if size < header:
                return
            yield bytes(data[4:8]), data[header:size]
            data = data[size:]

    def _collect(self, data: memoryview) -> None:
        for kind, content in self._boxes(data):
            self._found[kind].append(content)
            if kind in _PARENTS:
                self._collect(content[_PARENTS[kind] :])

    def _first(self, kind: bytes) -> list[memoryview]:
        return self._found[kind][:1]

    def _types(self) -> Iterator[tuple[int, bytes]]:
        for box in self._first(b"iinf"):
            for _, entry in self._boxes(box[8 if box[0] else 6 :]):
                fields = Fields(entry)
                item = fields.bits(32 if fields.version() > 2 else 16)
                yield item, fields.bits(48).to_bytes(6)[2:]

    def _places(self) -> Iterator[tuple[int, list[memoryview]]]:
        for fields in map(Fields, self._first(b"iloc")):
            version = fields.version()
            offset_bits, length_bits, base_bits, index_bits = (8 * fields.bits(4) for _ in range(4))
            number_bits = 32 if version > 1 else 16
            for _ in range(fields.bits(number_bits)):
                item = fields.bits(number_bits)
                inline = version and fields.bits(16) & 15 == 1
                store = self._found[b"idat"][0] if inline else self._file
                fields.bits(16)
                base, count, extents = fields.bits(base_bits), fields.bits(16), []
                self.count_parts(1 + count)
                for _ in range(count):
                    fields.bits(index_bits if version else 0)
                    rest = store[base + fields.bits(offset_bits) :]
                    extents.append(rest[: fields.bits(length_bits) or None])
                yield item, extents

    def _properties(self) -> Iterator[tuple[int, list[tuple[bytes, memoryview]]]]:
        known = [entry for box in self._first(b"ipco") for entry in self._boxes(box)]
        for fields in map(Fields, self._found[b"ipma"]):
            version, index_bits = fields.bits(8), 15 if fields.bits(24) & 1 else 7
            for _ in range(fields.bits(32)):
                item, count = fields.bits(32 if version else 16), fields.bits(8)
                self.count_parts(1 + count)
                indices = [fields.bits(1 + index_bits) % (1 << index_bits) for _ in range(count)]
                yield item, [known[index - 1] for index in indices if 0 < index <= len(known)]

    def _sources(self) -> dict[int, list[int]]:
        sources = defaultdict(list)
        for box in self._first(b"iref"):
            number_bits = 32 if box[0] else 16
            for kind, content in self._boxes(box[4:]):
                fields = Fields(content)
                item, count = fields.bits(number_bits), fields.bits(16)
                self.count_parts(count)
                for other in (fields.bits(number_bits) for _ in range(count)):
                    if kind == b"dimg":  # the item is derived from the other
                        sources[item].append(other)
                    elif kind == b"auxl":  # the item is the other's alpha, depth or gain map
                        sources[other].append(item)
        return sources
