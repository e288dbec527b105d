"""What /docs needs to know of routes that read their own bodies and check their own keys."""

from typing import Any

from fastapi.security import HTTPBearer

# These check nothing. They give /docs a field for each key.
CLIENT_KEY = HTTPBearer(scheme_name="ClientKey", description="The router's --api-key.", auto_error=False)
ADMIN_KEY = HTTPBearer(scheme_name="AdminKey", description="The router's --admin-key.", auto_error=False)


def takes_json(example: dict[str, Any]) -> dict[str, Any]:
    content = {"application/json": {"schema": {"type": "object"}, "example": example}}
    return {"requestBody": {"required": True, "content": content}}
