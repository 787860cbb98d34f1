"""A real registry, set up like the public ones: with a token service, and its blobs on another host."""

import base64
import json
import time
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from tests.support.internet import Web, loopback_address
from tests.support.oci import Registry
from tests.support.tls import make_certificates

BASIC = "Basic " + base64.b64encode(Registry.LOGIN.encode()).decode()
_NAME = "registry.test"


def _encoded(data):
    return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(
        b"="
    )


class _Blobs(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.requests.append((self.path, self.headers))


class _Tokens(BaseHTTPRequestHandler):
    """Anybody may pull what is not beneath `private/`. With the login, all is allowed."""

    def do_GET(self):
        query, login = parse_qs(urlsplit(self.path).query), self.headers["authorization"]
        self.server.requests.append((query, login))
        access = [
            {"type": kind, "name": name, "actions": actions.split(",") if login == BASIC else ["pull"]}
            for kind, name, actions in (scope.split(":") for scope in query.get("scope", ()))
            if login == BASIC or not name.startswith("private/")
        ]
        body = (
            self.server.answer
            or json.dumps({"token": self.server.sign(query["service"][0], access)}).encode()
        )
        self.send_response(200 if login in (None, BASIC) else 401)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class TokenRegistry(ExitStack):
    """`tokens` and `blobs` are the two other servers, with their `requests`."""

    def __init__(self, folder):
        super().__init__()
        signer = make_certificates(folder / "signer")
        self._key = serialization.load_pem_private_key(signer.key.read_bytes(), None)
        certificate = x509.load_pem_x509_certificate(signer.cert.read_bytes())
        self._chain = [base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()]
        self._data, self.lifetime = folder / "registry/data", 3600
        self.blobs = self.enter_context(
            Web(loopback_address(), handler=partial(_Blobs, directory=self._data))
        )
        self.tokens = self.enter_context(Web(loopback_address(), handler=_Tokens))
        self.tokens.sign, self.tokens.answer = self._sign, None
        token = {"realm": f"{_url(self.tokens)}/token", "service": _NAME, "issuer": _NAME}
        self.registry = Registry(
            folder / "registry",
            auth={"token": token | {"rootcertbundle": str(signer.ca)}},
            middleware={"storage": [{"name": "redirect", "options": {"baseurl": _url(self.blobs)}}]},
        )
        self.enter_context(self.registry)

    def push(self, layout, name, *options):
        self.registry.push(layout, name, f"--dest-creds={Registry.LOGIN}", *options)

    def settings(self, login=None, url=f"https://{_NAME}"):
        """With which guests find it as the registry `hub`."""
        upstream = f"http://{login + '@' if login else ''}{self.registry.address}"
        registries = {"hub": [{"url": url, "images": True, "upstream": upstream}]}
        return {"registries": registries, "egress_allow": "127.0.0.0/8"}

    def file_of(self, digest):
        algorithm, value = digest.split(":")
        return self._data / f"docker/registry/v2/blobs/{algorithm}/{value[:2]}/{value}/data"

    def _sign(self, service, access):
        now = int(time.time())
        claims = {
            "iss": _NAME,
            "aud": service,
            "nbf": now - 3600,
            "exp": now + self.lifetime,
            "access": access,
        }
        signed = _encoded({"typ": "JWT", "alg": "ES256", "x5c": self._chain}) + b"." + _encoded(claims)
        numbers = utils.decode_dss_signature(self._key.sign(signed, ec.ECDSA(hashes.SHA256())))
        return (signed + b"." + _encoded(b"".join(number.to_bytes(32) for number in numbers))).decode()


def _url(server):
    return "http://{}:{}".format(*server.server_address)
