"""moto's S3 server in a process of its own on 127.0.0.1, with switches that make it slow, forbidding or absent."""

import contextlib
import io
import json
import logging
import os
import subprocess
import sys
import time
import urllib.request
import uuid

DUMMY_KEYS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_MAX_ATTEMPTS": "1",
}


class Server:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex}"
        self._ask("PUT", name)
        return f"s3://{name}"

    def set(self, **switches):
        """`delay` in seconds; the methods that are `forbidden`; those that are `cut` off without an answer."""
        return json.loads(self._ask("POST", "_switches", json.dumps(switches).encode()))

    def reset(self):
        self.set(delay=0, forbidden=[], cut=[], downloads=[])

    def downloads(self):
        """The name and the size of each since `reset`."""
        return self.set()["downloads"]

    def _ask(self, method, path, data=None):
        request = urllib.request.Request(f"{self.endpoint}/{path}", data, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.read()


@contextlib.contextmanager
def serving():
    """The environment keeps pointing here afterwards, so that no client ever turns to another address."""
    os.environ.update(DUMMY_KEYS)
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as process:
        try:
            server = Server(int(process.stdout.readline()))
            os.environ.update(AWS_ENDPOINT_URL=server.endpoint, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
            yield server
        finally:
            process.kill()


def store():
    import s3fs

    files = s3fs.S3FileSystem()
    files.invalidate_cache()
    return files


def names(url):
    return sorted(path.rpartition("/")[2] for path in store().find(url))


def serve():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    moto = create_backend_app("s3")
    switches = {"delay": 0, "forbidden": [], "cut": [], "downloads": []}

    @Request.application
    def app(request):
        if request.path == "/_switches":
            switches.update(json.loads(request.get_data()))
            return Response(json.dumps(switches))
        time.sleep(switches["delay"])
        if request.method in switches["cut"]:
            request.environ["werkzeug.socket"].shutdown(2)
            return Response()
        if request.method in switches["forbidden"]:
            return Response("<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", 403)
        body = request.get_data()  # which raises if the client has died, as a real store keeps nothing then
        whole = {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body)), "wsgi.input_terminated": True}
        response = Response.from_app(moto, request.environ | whole)
        if request.method == "GET" and request.path.count("/") > 1:
            switches["downloads"].append([request.path.rpartition("/")[2], response.content_length or 0])
        return response

    logging.disable(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    serve()
