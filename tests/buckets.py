"""S3 on loopback, with a log of its requests."""

import contextlib
import logging
import uuid
from types import SimpleNamespace

import fsspec

SECRET = "s3cr3tS3CR3T"
EMPTY_PAGE = (
    b"<ListBucketResult><KeyCount>0</KeyCount><IsTruncated>true</IsTruncated>"
    b"<NextContinuationToken>start</NextContinuationToken></ListBucketResult>"
)


@contextlib.contextmanager
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server, log = ThreadedMotoServer("127.0.0.1", 0, verbose=False), []
    server.start()
    app, paging = server._server.app, []

    def logged(environ, start_response):
        log.append(f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}")
        query = environ["QUERY_STRING"]
        if paging and "list-type=2" in query and "continuation-token" not in query:
            start_response("200 OK", [("Content-Type", "application/xml")])
            return [EMPTY_PAGE]
        environ["QUERY_STRING"] = query.replace("continuation-token=start", "")
        return app(environ, start_response)

    @contextlib.contextmanager
    def empty_first_pages():
        paging.append(True)
        try:
            yield
        finally:
            paging.clear()

    server._server.app = logged
    try:
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            log=log,
            empty_first_pages=empty_first_pages,
        )
    finally:
        server.stop()


def new_bucket(server, clip):
    """A bucket that holds clip.mp4."""
    options = {"key": "testing", "secret": SECRET, "endpoint_url": server.url}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    filesystem, bucket = fsspec.filesystem("s3", use_listings_cache=False, **options), uuid.uuid4().hex
    filesystem.call_s3("create_bucket", Bucket=bucket)
    filesystem.pipe_file(f"{bucket}/clip.mp4", clip.read_bytes())
    return SimpleNamespace(root=f"s3://{bucket}", options=options, filesystem=filesystem, log=server.log)
