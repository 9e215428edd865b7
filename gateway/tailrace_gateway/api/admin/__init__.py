"""The operator's routes, and the same views for a team of itself."""

OPERATOR_PATHS = ("/admin/", "/v1/organization/")
