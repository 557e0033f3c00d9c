"""An object, a prefix or a glob in S3.

A log is passed over several times, so each object is fetched once, and then read as a file.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from nextbest.errors import InputError
from nextbest.progress import tracked
from nextbest.sources.delta import delta_piece
from nextbest.sources.files import DELTA_LOG, WILDCARD, is_data, open_file, with_folder_columns
from nextbest.sources.opening import Opening, from_extra, scheme_of, shown
from nextbest.tables.table import Piece

PATIENCE, ATTEMPTS = 10, 2  # seconds of silence from the server, and tries of each request
KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, to a user who may read it"
WAYS_OUT = {
    "NoSuchBucket": "the bucket does not exist. Check its name, and AWS_ENDPOINT_URL",
    "NoSuchKey": "it was removed while the log was read. Try again",
    "AccessDenied": f"access was denied. {KEYS} and list the bucket",
    "InvalidAccessKeyId": f"the access key is unknown. {KEYS}",
    "SignatureDoesNotMatch": f"the secret key is wrong. {KEYS}",
    "ExpiredToken": "the credentials have expired. Sign in again",
}


def open_bucket(source: Any, opening: Opening) -> list[Piece] | None:
    if scheme_of(source) not in ("s3", "s3a"):
        return None
    if shown(source) != source:
        raise InputError(f"{shown(source)}: credentials do not go in the path. {KEYS}.")
    boto3, settings = (from_extra(name, "s3", source) for name in ("boto3", "botocore.config"))
    bucket, _, pattern = source.partition("://")[2].partition("/")
    with _explained(source):
        session = boto3.Session()
        patience = {"connect_timeout": PATIENCE, "read_timeout": PATIENCE}
        config = settings.Config(**patience, retries={"total_max_attempts": ATTEMPTS})
        client = session.client("s3", config=config)
        found = _objects(client, bucket, pattern)
        if any(within.parts[:1] == (DELTA_LOG,) for within in found.values()):
            return [delta_piece(f"s3://{bucket}/{pattern}", opening, _storage(session, client))]
        if any(DELTA_LOG in within.parts for within in found.values()):
            raise InputError(f"{source} holds a Delta table. Name that table's own folder.")
        if not (keys := [k for k, within in found.items() if k == pattern or is_data(within)]):
            raise InputError(
                f"{source}: the bucket holds no CSV, TSV, Parquet, JSON Lines or Excel file "
                "there. Check the path."
            )
        pieces = []
        for key in tracked("Fetching from S3", keys):
            copy = opening.scratch.file(PurePosixPath(key).suffix)
            # This body checks its length, so one that is cut short raises.
            with copy.open("wb") as file:
                file.writelines(
                    client.get_object(Bucket=bucket, Key=key)["Body"].iter_chunks(2**20)
                )
            piece = open_file(copy, f"s3://{bucket}/{key}", opening)
            pieces.append(with_folder_columns(piece, found[key]))
        return pieces


def _objects(client: Any, bucket: str, pattern: str) -> dict[str, PurePosixPath]:
    """The keys that a key, a folder or a glob stands for, each with its path below the folder."""
    start = WILDCARD.split(pattern)[0]
    if is_data(name := PurePosixPath(PurePosixPath(pattern).name)) and start == pattern:
        with suppress(client.exceptions.ClientError):  # one object needs no right to list
            client.head_object(Bucket=bucket, Key=pattern)
            return {pattern: name}
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=start)
    keys = sorted(each["Key"] for page in pages for each in page.get("Contents", []))
    keys = [key for key in keys if not key.endswith("/")]
    if pattern in keys and not any(key.startswith(f"{pattern}/") for key in keys):
        return {pattern: name}
    if start == pattern:
        root = re.sub(r"(?<=[^/])$", "/", pattern)
        keys = [key for key in keys if key.startswith(root)]
    else:
        root = start[: start.rfind("/") + 1]
        keys = [k for k in keys if DELTA_LOG in k or _fits(k.split("/"), pattern.split("/"))]
        if any(DELTA_LOG in key for key in keys):
            raise InputError(f"s3://{bucket}/{root} holds a Delta table. Name its own folder.")
    return {key: PurePosixPath(key.removeprefix(root)) for key in keys}


def _fits(parts: list[str], pattern: list[str]) -> bool:
    """As a glob does on a disk: * stays within a folder, and ** crosses any number."""
    if not parts or not pattern:
        return not parts and pattern in ([], ["**"])
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _storage(session: Any, client: Any) -> dict[str, str]:
    """The server and the credentials that boto3 found, for Delta's own reader."""
    keys, endpoint = session.get_credentials().get_frozen_credentials(), client.meta.endpoint_url
    storage = {
        "aws_access_key_id": keys.access_key,
        "aws_secret_access_key": keys.secret_key,
        "aws_session_token": keys.token,
        "aws_region": client.meta.region_name,
        "aws_endpoint_url": endpoint,
        "allow_http": str(endpoint.startswith("http:")).lower(),
    }
    return {name: value for name, value in storage.items() if value}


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
