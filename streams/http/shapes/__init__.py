"""The public response types: the OpenAPI document is generated from them, and the Python client returns them."""
