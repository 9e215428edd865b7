"""Real agent clients against a `script` engine. They need Node.js, so `make test` leaves them out."""
