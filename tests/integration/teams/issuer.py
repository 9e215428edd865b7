"""An OpenID Connect issuer on loopback."""

import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

AUDIENCE = "tailrace"


class Issuer:
    def __init__(self):
        self.fetches, issuer = 0, self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                issuer.fetches += self.path == "/keys"
                self.send_response(200)
                self.end_headers()
                body = issuer.key_set() if self.path == "/keys" else {"jwks_uri": f"{issuer.url}/keys"}
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.flags = ["--oidc-issuer", self.url, "--oidc-audience", AUDIENCE, "--oidc-team-claim", "groups"]
        self.rotate("RS256")
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def rotate(self, algorithm):
        key = (
            rsa.generate_private_key(65537, 2048)
            if algorithm == "RS256"
            else ec.generate_private_key(ec.SECP256R1())
        )
        self.kid, self.algorithm, self.key = uuid.uuid4().hex, algorithm, key

    def key_set(self):
        public = jwt.get_algorithm_by_name(self.algorithm).to_jwk(self.key.public_key(), as_dict=True)
        return {"keys": [public | {"kid": self.kid, "use": "sig"}]}

    def claims(self, team, **changes):
        claims = {
            "iss": self.url,
            "aud": AUDIENCE,
            "sub": "zoe",
            "groups": team,
            "exp": time.time() + 600,
        } | changes
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, team, **changes):
        return jwt.encode(self.claims(team, **changes), self.key, self.algorithm, {"kid": self.kid})

    def close(self):
        self._server.shutdown()
        self._server.server_close()
