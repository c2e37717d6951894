"""The liveness and readiness probes, which need no API key."""

from fastapi import APIRouter

from speechrt_app.gateway.service import ServiceDep

router = APIRouter(prefix="/health")


@router.get("/live")
async def live(service: ServiceDep) -> dict[str, str]:
    service.status.check_live()
    return {"status": service.status.phase}


@router.get("/ready")
async def ready(service: ServiceDep) -> dict[str, str]:
    service.status.check_ready()
    return {"status": service.status.phase}
