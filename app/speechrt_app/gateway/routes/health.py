"""For probes. They need no key."""

from fastapi import APIRouter

from speechrt_app.gateway.service import Served

router = APIRouter(prefix="/health")


@router.get("/live")
async def live(service: Served) -> dict[str, str]:
    return {"status": service.status.phase}


@router.get("/ready")
async def ready(service: Served) -> dict[str, str]:
    service.status.check_ready()
    return {"status": service.status.phase}
