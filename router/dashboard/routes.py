"""Serves the page and its assets."""

from fastapi import APIRouter

dashboard = APIRouter(tags=["dashboard"])
