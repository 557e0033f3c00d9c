"""An object, a prefix or a glob in S3.

A log is passed over several times, so each object is fetched once, and then read as a file.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from nextbest.data.table import Piece
from nextbest.errors import InputError
from nextbest.plugins import from_extra
from nextbest.progress import tracked
from nextbest.sources.files import WILDCARD, delta_piece, open_file, with_folder_columns
from nextbest.sources.formats import (
    DELTA_LOG,
    PARQUET_START,
    READABLE,
    check_one_copy,
    check_unversioned,
    content_of,
    is_bookkeeping,
    table_files,
    unmatched_folder,
)
from nextbest.sources.pieces import ReadOptions, scheme_of, shown

PATIENCE = 10  # seconds of silence from the server
ATTEMPTS, SILENT_ATTEMPTS = 6, 2  # of a request that is told to slow down, and of one unanswered
AMAZON = re.compile(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com(\.cn)?")
KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to a user who may read it"
WAYS_OUT = {
    "NoSuchBucket": "the bucket does not exist. Check its name, and AWS_ENDPOINT_URL",
    "NoSuchKey": "it was removed while the log was read. Try again",
    "AccessDenied": f"access was denied. {KEYS} and list the bucket",
    "InvalidAccessKeyId": f"the access key is unknown. {KEYS}",
    "SignatureDoesNotMatch": f"the secret key is wrong. {KEYS}",
    "ExpiredToken": "the credentials have expired. Sign in again",
    "SlowDown": "the server is too busy, and kept asking to slow down. Try again later",
}

Found = dict[str, PurePosixPath]  # the keys to read, each with its path below the source's folder


class Bucket:
    """The requests that reading makes of one bucket."""

    def __init__(self, name: str, source: str) -> None:
        boto3, config = (from_extra(each, "s3", source) for each in ("boto3", "botocore.config"))
        retries = {"mode": "standard", "total_max_attempts": ATTEMPTS}
        settings = config.Config(connect_timeout=PATIENCE, read_timeout=PATIENCE, retries=retries)
        self.name, self._session = name, boto3.Session()
        self._client = self._session.client("s3", config=settings)
        self._region = self._client.meta.region_name
        self._client.meta.events.register_first("needs-retry.s3", _stop_if_silent)
        self._client.meta.events.register("before-send.s3", self._note_region)

    def keys(self, prefix: str) -> list[str]:
        pages = self._client.get_paginator("list_objects_v2")
        listed = pages.paginate(Bucket=self.name, Prefix=prefix)
        keys = (each["Key"] for page in listed for each in page.get("Contents", []))
        return sorted(key for key in keys if not key.endswith("/"))

    def some_names(self, folder: str, subfolder: str) -> list[str]:
        """The first names in a subfolder, or none if there is no right to list it."""
        prefix = f"{folder}{subfolder}/"
        with suppress(self._client.exceptions.ClientError):
            page = self._client.list_objects_v2(Bucket=self.name, Prefix=prefix)
            return [each["Key"].removeprefix(prefix) for each in page.get("Contents", [])]
        return []

    def size(self, key: str) -> int:
        """0 where there is no such object."""
        with suppress(self._client.exceptions.ClientError):
            return int(self._client.head_object(Bucket=self.name, Key=key)["ContentLength"])
        return 0

    def body(self, key: str, **options: str) -> Any:
        return self._client.get_object(Bucket=self.name, Key=key, **options)["Body"]

    def is_part(self, root: str, path: PurePosixPath) -> bool:
        """Whether an object is Parquet, or empty."""
        try:
            start = self.body(f"{root}{path}", Range=f"bytes=0-{len(PARQUET_START) - 1}").read()
        except self._client.exceptions.ClientError as error:
            if error.response["Error"].get("Code") != "InvalidRange":
                raise
            return True
        return start[: len(PARQUET_START)] in (PARQUET_START, b"")

    def storage(self) -> dict[str, str]:
        """The server and the credentials that boto3 found, for Delta's own reader."""
        keys = self._session.get_credentials().get_frozen_credentials()
        endpoint = self._client.meta.endpoint_url
        storage = {
            "aws_access_key_id": keys.access_key,
            "aws_secret_access_key": keys.secret_key,
            "aws_session_token": keys.token,
            "aws_region": self._region,
            # Amazon's own address is that of the default region, which may not be the bucket's.
            "aws_endpoint_url": None if AMAZON.fullmatch(endpoint) else endpoint,
            "allow_http": str(endpoint.startswith("http:")).lower(),
        }
        return {name: value for name, value in storage.items() if value}

    def _note_region(self, request: Any, **_: Any) -> None:
        """boto3 follows a bucket to its region, and tells it only in the request's signature."""
        signature = str(request.headers.get("Authorization"))
        if region := re.search(r"/([^/]+)/s3/aws4_request", signature):
            self._region = region[1]


def _stop_if_silent(attempts: int, caught_exception: Exception | None, **_: Any) -> None:
    if caught_exception and attempts >= SILENT_ATTEMPTS:
        raise caught_exception


def open_bucket(source: Any, options: ReadOptions) -> list[Piece] | None:
    if scheme_of(source) not in ("s3", "s3a"):
        return None
    if shown(source) != source:
        raise InputError(f"{shown(source)}: credentials do not go in the path. {KEYS}.")
    name, _, pattern = source.partition("://")[2].partition("/")
    with _explained(source):
        bucket = Bucket(name, source)
        if WILDCARD.search(pattern):
            found = _matching(bucket, pattern)
        else:
            found = _single(bucket, pattern)
            root = f"{pattern.rstrip('/')}/".lstrip("/")
            keys = [] if found else bucket.keys(root)
            if any(key.startswith(f"{root}{DELTA_LOG}/") for key in keys):
                return [delta_piece(f"s3://{name}/{pattern}", options, bucket.storage())]
            found = found or _in_folder(bucket, root, keys) or _single(bucket, pattern, True)
        if not found:
            raise InputError(
                f"{source}: the bucket holds no CSV, TSV, Parquet, JSON Lines or Excel file "
                "there. Check the path."
            )
        pieces = []
        for key in tracked("Fetching from S3", list(found)):
            copy = options.scratch.file(PurePosixPath(key).suffix)
            # This body checks its length, so one that is cut short raises.
            with copy.open("wb") as file:
                file.writelines(bucket.body(key).iter_chunks(2**20))
            piece = open_file(copy, f"s3://{name}/{key}", options)
            pieces.append(with_folder_columns(piece, found[key]))
        return pieces


def _single(bucket: Bucket, key: str, any_name: bool = False) -> Found:
    """One object needs no right to list. An empty one may only mark a folder of that name."""
    name = PurePosixPath(PurePosixPath(key).name)
    named = key and not key.endswith("/") and (any_name or content_of(name) in READABLE)
    return {key: name} if named and bucket.size(key) else {}


def _in_folder(bucket: Bucket, root: str, keys: list[str]) -> Found:
    place, paths = f"s3://{bucket.name}/{root}", _below(root, keys)
    _check_unversioned(bucket, root, keys, keys)
    kept = set(table_files(place, paths.values(), partial(bucket.is_part, root)))
    check_one_copy(place, sorted(kept))
    return {key: path for key, path in paths.items() if path in kept}


def _matching(bucket: Bucket, pattern: str) -> Found:
    start, parts = WILDCARD.split(pattern)[0], pattern.split("/")
    root, place = start[: start.rfind("/") + 1], f"s3://{bucket.name}/{pattern}"
    keys, fixed, found = bucket.keys(start), not WILDCARD.search(parts[-1]), {}
    for key, path in _below(root, keys).items():
        if not fixed and is_bookkeeping(path):
            continue
        if _fits(key.split("/"), parts):
            found[key] = path
        elif any(_fits(folder.split("/")[:-1], parts) for folder in _folders_of(key)):
            raise unmatched_folder(place, key.rpartition("/")[0])
    _check_unversioned(bucket, start, keys, list(found))
    check_one_copy(place, list(found.values()))
    return found


def _below(root: str, keys: list[str]) -> Found:
    return {key: PurePosixPath(key.removeprefix(root)) for key in keys}


def _folders_of(key: str) -> list[str]:
    """Return the prefix of each folder that holds a key. The bucket's own is empty."""
    return ["", *(key[: mark.end()] for mark in re.finditer("/", key))]


def _check_unversioned(bucket: Bucket, prefix: str, listed: list[str], read: list[str]) -> None:
    """`listed` are all the keys that start with `prefix`, and `read` those that are to be read."""
    names = defaultdict(list)
    for key in listed:
        for folder in _folders_of(key):
            names[folder].append(key.removeprefix(folder))

    def names_in(folder: str, subfolder: str) -> list[str]:
        if not folder.startswith(prefix):
            return bucket.some_names(folder, subfolder)
        return names.get(f"{folder}{subfolder}/", [])

    for folder in sorted({folder for key in read for folder in _folders_of(key)}):
        check_unversioned(f"s3://{bucket.name}/{folder}", partial(names_in, folder))


def _fits(parts: list[str], pattern: list[str]) -> bool:
    """As a glob does on a disk: * stays within a folder, and ** crosses any number."""
    if not parts or not pattern:
        return not parts and pattern in ([], ["**"])
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


@contextmanager
def _explained(source: str) -> Iterator[None]:
    errors = from_extra("botocore.exceptions", "s3", source)
    try:
        yield
    except errors.ClientError as error:
        code = error.response["Error"].get("Code")
        cause = WAYS_OUT.get(code, f"the server answered {code}. Check the path and the region")
        raise InputError(f"{source}: {cause}.") from None
    except (errors.NoCredentialsError, errors.PartialCredentialsError, errors.ProfileNotFound):
        raise InputError(f"{source}: no credentials were found. {KEYS}.") from None
    except errors.ParamValidationError:
        raise InputError(f"{source} names no bucket. Write it as s3://bucket/path.") from None
    except errors.BotoCoreError as error:
        raise InputError(
            f"{source} could not be read whole, so none of it is used: {shown(error)}. Check that "
            "the server is up, and AWS_ENDPOINT_URL, and try again."
        ) from None
