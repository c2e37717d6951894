"""The gateway's HTTP routes.

FastAPI derives each operation id from a route function's name, and publishes its docstring in `/openapi.json`.
"""
