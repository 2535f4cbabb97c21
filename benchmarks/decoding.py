"""The memory that a decode reserves against what it takes, and how soon heavy files are refused.

python -m benchmarks.decoding [--megapixels 12] [--only TEXT] [--keep FOLDER]

Linux only. Fails if a decode takes more than it reserved, or a refusal takes over a second.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from sircplus.errors import ImageTooLargeError
from sircplus.images.decoding import decode
from sircplus.images.preprocessing import Preprocessing
from tests.support.heavy_images import PAST_A_LIMIT, jpeg_with_scans, saved, small

MODEL = Preprocessing(size=(224, 224), resize=(256, 256), mean=(0, 0, 0), std=(1, 1, 1))
REFUSAL_SECONDS = 1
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


def resident(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measure(path: Path, kind: str) -> tuple[int, int, float, str]:
    """The bytes reserved, the growth to the peak, the seconds and any refusal of one decode."""
    Image.MAX_IMAGE_PIXELS = None  # as in the service
    decode(small(kind), MODEL)  # the libraries' code is paged in once for each process
    data, reserved, refusal = path.read_bytes(), [0], ""
    Path("/proc/self/clear_refs").write_text("5")  # restarts the record of the peak
    before, start = resident("VmRSS"), time.perf_counter()
    try:
        decode(data, MODEL, reserve=lambda size: nullcontext(reserved.append(size)))
    except ImageTooLargeError as error:
        refusal = str(error)
    return reserved[-1], resident("VmHWM") - before, time.perf_counter() - start, refusal


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=float, default=12)
    parser.add_argument("--only", default="", help="a pattern for the names of the files to try")
    parser.add_argument("--keep", type=Path, help="a folder in which the files are kept and reused")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sircplus.images.decoding"])
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, context.Pool(1, maxtasksperchild=1) as pool:

        def run(name: str, kind: str, make: Callable[[], bytes]) -> tuple[int, int, float, str]:
            path = Path(arguments.keep or scratch, f"{name} {arguments.megapixels:g}")
            if not path.exists():
                path.write_bytes(make())
            return pool.apply(measure, (path, kind))

        print("| File | Reserved, MB | Peak, MB | Ratio | Seconds |\n|---|--:|--:|--:|--:|")
        for name, (kind, mode, options) in cases().items():
            if re.search(arguments.only, name):
                reserved, peak, seconds, _ = run(
                    name,
                    kind,
                    lambda: saved(photo(arguments.megapixels, mode), kind, **options),  # noqa: B023
                )
                failures += peak > reserved
                sizes = f"{reserved / MEGABYTE:.1f} | {peak / MEGABYTE:.1f}"
                print(f"| {name} | {sizes} | {reserved / peak:.2f} | {seconds:.2f} |", flush=True)

        print("\n| File | Limit | Peak, MB | Milliseconds |\n|---|---|--:|--:|")
        large = ("jpeg-scans", lambda: jpeg_with_scans(1000, side=10_000))
        for name, (limit, make) in {
            **PAST_A_LIMIT,
            "100-megapixel JPEG with 1,000 scans": large,
        }.items():
            if re.search(arguments.only, f"refused: {name}"):
                _, peak, seconds, refusal = run(name, "JPEG", make)
                failures += limit not in refusal or seconds > REFUSAL_SECONDS
                named = limit if limit in refusal else "not refused"
                print(f"| {name} | {named} | {peak / MEGABYTE:.0f} | {1000 * seconds:.0f} |")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
