"""What the caches are doing."""

from fastapi import APIRouter

cache = APIRouter(tags=["admin"])
