"""The memory that a decode may use against what it takes, and what hostile files cost.

python -m benchmarks.decoding [--megapixels 12] [--only TEXT] [--keep FOLDER]

Linux only. Memory and time include the decoding child's. Fails if an honest file is refused, or
any decode takes more memory than it reserved.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image, ImageCms

from sircplus.errors import ImageError
from sircplus.images.decoding import decode_views
from sircplus.images.preprocessing import Preprocessing
from tests.support.heavy_images import HOSTILE, saved, small

MODEL = Preprocessing(size=(224, 224), resize=(256, 256), mean=(0, 0, 0), std=(1, 1, 1))
MEGABYTE = 1 << 20


def photo(megapixels: float, mode: str) -> Image.Image:
    height = round((megapixels * 1e6 * 3 / 4) ** 0.5 / 8) * 8
    coarse = np.random.default_rng(0).integers(0, 256, (48, 64, 4), dtype=np.uint8)
    picture = Image.fromarray(coarse if "A" in mode and mode != "LAB" else coarse[..., :3])
    picture = picture.resize((height * 4 // 3, height), Image.Resampling.BILINEAR)
    if mode == "F":
        return Image.fromarray(np.asarray(picture.convert("L")) / np.float32(255))
    return picture.convert("L" if mode == "I;16" else mode).convert(mode)


def cases() -> dict[str, tuple[str, str, dict[str, Any]]]:
    """By name: the format, the mode and the options to save with."""
    exif = Image.Exif()
    exif[274] = 6
    turned = {"exif": exif.tobytes()}
    # sRGB with red and blue exchanged.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = re.sub(rb"[rb](?=XYZ)", lambda m: b"r" if m[0] == b"b" else b"b", profile)
    managed = {"icc_profile": profile}
    lzw, full_chroma = {"compression": "tiff_lzw"}, {"subsampling": "4:4:4"}
    variants: list[tuple[str, str, str, dict[str, Any]]] = [
        ("JPEG", "RGB", "", {}),
        ("JPEG", "RGB", "progressive", {"progressive": True}),
        ("JPEG", "CMYK", "progressive, turned", {"progressive": True, **turned}),
        *(("PNG", mode, "", {}) for mode in ("1", "L", "P", "LA", "RGB", "RGBA", "I;16")),
        ("PNG", "RGB", "profile", managed),
        ("PNG", "RGBA", "profile, turned", managed | turned),
        ("GIF", "P", "transparent", {"transparency": 0, "disposal": 2}),
        ("BMP", "RGB", "", {}),
        ("WEBP", "RGB", "", {}),
        ("WEBP", "RGBA", "lossless, turned", {"lossless": True, "quality": 0, **turned}),
        *(("TIFF", mode, "", {}) for mode in ("RGB", "CMYK", "LAB", "F")),
        ("TIFF", "RGB", "LZW, turned", lzw | turned),
        ("TIFF", "RGB", "LZW, one strip", {"strip_size": 1 << 30, **lzw}),
        ("TIFF", "RGB", "JPEG", {"compression": "jpeg"}),
        ("AVIF", "RGB", "", {}),
        ("AVIF", "RGBA", "4:4:4, turned", full_chroma | turned),
        ("HEIF", "RGB", "", {}),
        ("HEIF", "RGB", "grid, profile, turned", {"tile_size": 512, **managed, **turned}),
        ("HEIF", "RGBA", "4:4:4, turned", full_chroma | turned),
        ("HEIF", "RGB", "turned", turned),
        ("HEIF", "I;16", "", {}),
    ]
    quick: dict[str, dict[str, Any]] = {
        "PNG": {"compress_level": 1},
        "WEBP": {"method": 0},
        "AVIF": {"speed": 10},
        "HEIF": {"quality": 50, "enc_params": {"preset": "ultrafast"}},
    }
    return {
        f"{kind} {mode} {note}".strip(): (kind, mode, quick.get(kind, {}) | options)
        for kind, mode, note, options in variants
    }


def resident(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def measure(data: bytes, kind: str) -> tuple[int, int, float, str]:
    """The bytes reserved, the growth to the sampled peak, the seconds and any refusal."""
    for warming in (small("PNG"), small(kind)):  # start a child, and page the codec's code in
        decode_views(warming, [MODEL])
    processes, reserved = [psutil.Process(), *psutil.Process().children()], [0]
    before = peak = resident(processes)
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        decoding = thread.submit(
            decode_views, data, [MODEL], reserve=lambda n: nullcontext(reserved.append(n) or n)
        )
        while not decoding.done():
            peak = max(peak, resident(processes))
            time.sleep(0.001)
    refusal = error.code if isinstance(error := decoding.exception(), ImageError) else ""
    return max(reserved), peak - before, time.perf_counter() - start, refusal


def files(megapixels: float) -> Iterator[tuple[str, str, Callable[[], bytes]]]:
    """Each file's name, its format, and what makes it."""
    for name, (kind, mode, options) in cases().items():
        yield name, kind, lambda: saved(photo(megapixels, mode), kind, **options)  # noqa: B023
    for name, make in HOSTILE.items():
        yield f"hostile: {name}", "JPEG", make


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=float, default=12)
    parser.add_argument("--only", default="", help="a pattern for the names of the files to try")
    parser.add_argument("--keep", type=Path, help="a folder in which the files are kept and reused")
    arguments = parser.parse_args()
    failures = 0
    print("| File | Reserved, MB | Peak, MB | Seconds | Refusal |\n|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, kind, make in files(arguments.megapixels):
            if not re.search(arguments.only, name):
                continue
            path = Path(arguments.keep or scratch, f"{name} {arguments.megapixels:g}")
            if not path.exists():
                path.write_bytes(make())
            reserved, peak, seconds, refusal = measure(path.read_bytes(), kind)
            failures += peak > reserved + MEGABYTE or (name in cases() and bool(refusal))
            sizes = f"{reserved / MEGABYTE:.0f} | {peak / MEGABYTE:.0f}"
            print(f"| {name} | {sizes} | {seconds:.2f} | {refusal} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
