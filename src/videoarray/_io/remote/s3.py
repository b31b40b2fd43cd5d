"""Requests to S3 that s3fs's own methods would make two or three of."""

from typing import Any

from videoarray._io.remote.event_loops import wait

PROTOCOLS = ("s3", "s3a")


def get(filesystem: Any, path: str, **request: str) -> tuple[bytes, dict[str, Any]]:
    """The bytes and the reply. `cat_file` drops the ETag, and may ask the size first."""
    bucket, key, version_id = filesystem.split_path(path)
    request |= {**filesystem.req_kw, **({"VersionId": version_id} if version_id else {})}
    response = filesystem.call_s3("get_object", Bucket=bucket, Key=key, **request)

    async def body() -> bytes:
        try:
            return bytes(await response["Body"].read())
        finally:
            response["Body"].close()

    return wait(filesystem, body()), response


def copy(filesystem: Any, path: str, target: str) -> None:
    bucket, key, _ = filesystem.split_path(target)
    source = dict(zip(("Bucket", "Key"), filesystem.split_path(path), strict=False))
    filesystem.call_s3("copy_object", Bucket=bucket, Key=key, CopySource=source, **filesystem.req_kw)


def first_names(filesystem: Any, path: str) -> list[str]:
    """Some of the objects under a path. `ls` of an empty folder lists its parent too."""
    bucket, key, _ = filesystem.split_path(path.rstrip("/"))
    found = filesystem.call_s3(
        "list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", **filesystem.req_kw
    )
    return [item["Key"] for item in found.get("Contents", ()) if item["Key"] != f"{key}/"]
