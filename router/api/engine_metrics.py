"""The workers' own series."""

from fastapi import APIRouter

engine_metrics = APIRouter(tags=["metrics"])
