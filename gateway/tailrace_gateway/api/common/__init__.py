"""Code shared by several APIs."""
