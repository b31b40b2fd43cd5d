"""Requests to S3 that s3fs's own methods would make two or three of."""

from collections.abc import Iterator
from typing import Any

from videoarray._io.remote.connections import wait

PROTOCOLS = ("s3", "s3a")
MOST_KEYS = 1000  # in one request to delete


def get(filesystem: Any, path: str, **request: str) -> tuple[bytes, dict[str, Any]]:
    """An object's bytes, and S3's response. `cat_file` drops the ETag, and may ask the size first."""
    bucket, key, version_id = filesystem.split_path(path)
    request |= filesystem.req_kw
    if version_id:
        request["VersionId"] = version_id
    response = filesystem.call_s3("get_object", Bucket=bucket, Key=key, **request)

    async def body() -> bytes:
        try:
            return bytes(await response["Body"].read())
        finally:
            response["Body"].close()

    return wait(filesystem, body()), response


def copy(filesystem: Any, path: str, target: str) -> None:
    """Copy an object within S3."""
    source_bucket, source_key, _ = filesystem.split_path(path)
    source = {"Bucket": source_bucket, "Key": source_key}
    bucket, key, _ = filesystem.split_path(target)
    filesystem.call_s3("copy_object", Bucket=bucket, Key=key, CopySource=source, **filesystem.req_kw)


def keys_under(filesystem: Any, path: str) -> Iterator[str]:
    """The objects under a path, fetched page by page. `ls` of an empty folder lists its parent too."""
    bucket, key, _ = filesystem.split_path(path.rstrip("/"))
    request = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", **filesystem.req_kw}
    while True:
        page = filesystem.call_s3("list_objects_v2", **request)
        yield from (item["Key"] for item in page.get("Contents", ()) if item["Key"] != f"{key}/")
        if not page.get("IsTruncated"):  # any page may be empty, the first too
            return
        request["ContinuationToken"] = page["NextContinuationToken"]


def delete(filesystem: Any, paths: list[str]) -> None:
    """Delete objects of one bucket. `rm` takes their names for globs, and hides a refusal."""
    for first in range(0, len(paths), MOST_KEYS):
        split_paths = [filesystem.split_path(path) for path in paths[first : first + MOST_KEYS]]
        bucket, _, _ = split_paths[0]
        objects = {"Objects": [{"Key": key} for _, key, _ in split_paths], "Quiet": True}
        reply = filesystem.call_s3("delete_objects", Bucket=bucket, Delete=objects, **filesystem.req_kw)
        for error in reply.get("Errors", ()):
            error_class = PermissionError if error.get("Code") == "AccessDenied" else OSError
            raise error_class(f"{error.get('Key')} was not deleted ({error.get('Code')})")
    filesystem.invalidate_cache()
