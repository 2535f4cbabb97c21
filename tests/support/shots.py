"""Near-identical shots of a picture, as cameras and augmentation make them."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def noisy(picture, random, deviation=8):
    pixels = np.asarray(picture)
    return Image.fromarray(np.uint8(random.normal(pixels, deviation).clip(0, 255)))


def resaved(picture, random):
    file = io.BytesIO()
    darker = ImageEnhance.Brightness(picture).enhance(random.uniform(0.8, 1))
    darker.save(file, "JPEG", quality=int(random.integers(60, 90)))
    return Image.open(file)


def mirrored(picture, random):
    return noisy(ImageOps.mirror(picture) if random.random() < 0.5 else picture, random, 2)


def shaken(picture, random):
    """Moved by up to 2% of its side."""
    x, y = random.uniform(0, 0.02, 2) * picture.size
    box = (x, y, x + 0.98 * picture.width, y + 0.98 * picture.height)
    return noisy(picture.resize(picture.size, Image.Resampling.BILINEAR, box), random, 2)
