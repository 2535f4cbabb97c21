"""The service's settings. Each is an option of `sircplus serve` and a `SIRCPLUS_*` variable."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AnyUrl, DirectoryPath, Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from sircplus.backends.choice import DeviceChoice, default_workers
from sircplus.classifier import PrecisionChoice
from sircplus.errors import check_local
from sircplus.images.decoding import MAX_PIXELS
from sircplus.process import available_cores

MEGABYTE = 1 << 20


def _option(default: object, metavar: str, meaning: str, **bounds: Any) -> Any:
    return Field(default, title=metavar, description=meaning, **bounds)


def _as_browsers_send_it(origin: str) -> str:
    if origin == "*":
        return origin
    if not re.fullmatch(r"(?i)[a-z][a-z0-9+.-]*://[^/*?#@]+/?", origin):
        raise ValueError("an origin is a scheme and a host, such as https://app.example.com")
    return str(AnyUrl(origin)).rstrip("/")  # in lower case, and without a default port


class Settings(BaseSettings):
    """Limits apply to each worker process."""

    model_config = SettingsConfigDict(
        env_prefix="SIRCPLUS_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    bundle: Path = _option(..., "BUNDLE", "A folder written by `calibrate`.")
    host: str = _option("127.0.0.1", "HOST", "0.0.0.0 serves other machines too.")
    port: int = _option(8080, "PORT", "0 takes a free one.", ge=0, le=65535)
    device: DeviceChoice = _option(
        "auto", "DEVICE", "cpu, or cuda or cuda:N, which fail unless a GPU works."
    )
    precision: PrecisionChoice = _option(
        "auto", "PRECISION", "fp32, fp16 or int8; auto takes the fastest that passes its probes."
    )
    workers: int | None = _option(
        None, "N", "Processes. Default: 1 on a CPU, and enough to keep a GPU busy.", ge=1
    )
    threads: int | None = _option(
        None, "N", "For each worker. Default: its share of the CPU quota.", ge=1
    )
    api_keys: Annotated[tuple[SecretStr, ...], NoDecode] = _option(
        (), "KEYS", "Keys to require, separated by commas. Prefer the variable."
    )
    root_path: str = _option("", "PATH", "The prefix under which a proxy offers the service.")
    cors_origins: Annotated[tuple[str, ...], NoDecode] = _option(
        (), "ORIGINS", "Sites whose pages may call the API, separated by commas; * for any."
    )
    log_level: Literal["debug", "info", "warning", "error"] = _option(
        "info", "LEVEL", "debug, info (a line a request), warning or error."
    )
    samples: DirectoryPath | None = _option(
        None, "FOLDER", "Images for the page at / to offer. They need no key."
    )
    reload_interval: float = _option(
        1, "SECONDS", "Between looks for a new bundle; 0 for SIGHUP only.", ge=0
    )
    request_timeout: float = _option(60, "SECONDS", "For one request.", gt=0)

    max_body_mb: float = _option(200, "MB", "One request's body.", gt=0)
    max_pixels: int = _option(MAX_PIXELS, "N", "In one image.", ge=1)
    max_batch_images: int = _option(128, "N", "In one request.", ge=1)
    max_queue: int = _option(
        256, "N", "Single images not yet answered, and as many again in batches.", ge=1
    )
    max_memory_mb: float | None = _option(
        None, "MB", "Of all workers together. Default: the container's limit.", gt=0
    )
    max_decode_mb: float | None = _option(
        None, "MB", "Memory of decodes in flight. Default: a share of that.", gt=0
    )
    max_upload_mb: float | None = _option(
        None, "MB", "Memory of bodies in flight. Default: a share of that.", gt=0
    )

    review_folder: Path | None = _option(
        None, "FOLDER", "Keep a sample of images here. By default none is stored."
    )
    review_max_mb: float = _option(1024, "MB", "Its size.", gt=0)
    review_rejected: float = _option(0.25, "SHARE", "Of the rejected images.", ge=0, le=1)
    review_accepted: float = _option(0.02, "SHARE", "Of the accepted images.", ge=0, le=1)
    review_keys: Annotated[tuple[SecretStr, ...], NoDecode] = _option(
        (), "KEYS", "Keys for labelling at /review, which is off without them. Prefer the variable."
    )

    @field_validator("root_path")
    @classmethod
    def _check_prefix(cls, value: str) -> str:
        if not re.fullmatch(r"[\w.~%@:/-]*", value, re.ASCII) or "//" in value:
            raise ValueError("give only the path, such as /classifier")
        prefix = f"/{value.strip('/')}".rstrip("/")
        if prefix in ("/v1", "/v2", "/review", "/page", "/samples"):
            raise ValueError("the service's own paths begin with that; choose another prefix")
        return prefix

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, value: str | Sequence[str]) -> list[str]:
        origins = value.replace(",", " ").split() if isinstance(value, str) else value
        return list(map(_as_browsers_send_it, origins))

    @field_validator("api_keys", "review_keys", mode="before")
    @classmethod
    def _split_keys(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if not (keys := value.replace(",", " ").split()):
            raise ValueError("it holds no key; unset it to serve without keys")
        return keys

    @model_validator(mode="after")
    def _check_review_folder(self) -> Self:
        if self.review_folder:
            check_local(self.review_folder)
        if self.review_keys and not self.review_folder:
            raise ValueError("review-keys needs a review-folder")
        if set(self.review_keys) & set(self.api_keys):
            raise ValueError("a review key is an API key too, whose callers could read the images")
        return self

    @cached_property
    def worker_count(self) -> int:
        return self.workers or default_workers(self.device)

    @property
    def worker_threads(self) -> int:
        return self.threads or max(1, available_cores() // self.worker_count)
