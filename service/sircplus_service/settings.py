"""The service's settings. Each is an option of `sircplus serve` and a `SIRCPLUS_*` variable."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import DirectoryPath, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from sircplus.backends.choice import DeviceChoice
from sircplus.classifier import PrecisionChoice
from sircplus.images.decoding import MAX_PIXELS
from sircplus.process import available_cores

MEGABYTE = 1 << 20


class Settings(BaseSettings):
    """Limits apply to each worker process."""

    model_config = SettingsConfigDict(
        env_prefix="SIRCPLUS_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    bundle: Path
    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, le=65535)
    device: DeviceChoice = "auto"
    precision: PrecisionChoice = "auto"
    workers: int = Field(1, ge=1)
    threads: int | None = Field(None, ge=1)
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = ()
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    samples: DirectoryPath | None = None
    reload_interval: float = Field(1.0, ge=0)

    max_body_mb: float = Field(200, gt=0)
    max_pixels: int = Field(MAX_PIXELS, ge=1)
    max_batch_images: int = Field(128, ge=1)
    max_queue: int = Field(256, ge=1)
    max_decode_mb: float | None = Field(None, gt=0)
    max_upload_mb: float = Field(2048, gt=0)
    request_timeout: float = Field(60, gt=0)

    review_folder: Path | None = None
    review_max_mb: float = Field(1024, gt=0)
    review_rejected: float = Field(0.25, ge=0, le=1)
    review_accepted: float = Field(0.02, ge=0, le=1)

    @field_validator("api_keys", mode="before")
    @classmethod
    def _split_keys(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if not (keys := value.replace(",", " ").split()):
            raise ValueError("it holds no key; unset it to serve without keys")
        return keys

    @property
    def worker_threads(self) -> int:
        return self.threads or max(1, available_cores() // self.workers)

    @property
    def decode_bytes(self) -> int:
        """By default, room for one image at the pixel limit and a large photo on each thread."""
        return int(MEGABYTE * (self.max_decode_mb or 1536 + 256 * self.worker_threads))
