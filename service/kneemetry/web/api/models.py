"""Routes for model bundles, model comparison and data set export."""

import tempfile
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, status
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, JsonValue

from kneemetry.repositories import bundles
from kneemetry.repositories.bundles import BundleInfo
from kneemetry.services import bundle_install, model_comparison
from kneemetry.services.dataset_export import DataSetExporter, ExportSelection
from kneemetry.services.model_comparison import ComparisonScope, ModelComparison
from kneemetry.web.api.schemas import describe_errors
from kneemetry.web.dependencies import AdminCaller, AuditLoggerDependency, ContextDependency, DatabaseDependency

router = APIRouter(tags=["models"])

UPLOAD_PATH = "/api/v1/models"
ModelNameParameter = Annotated[str, Path(examples=["long-leg"])]
_ZIP_CONTENT = {"content": {"application/zip": {"schema": {"type": "string", "format": "binary"}}}}


class ModelView(BaseModel):
    """One version of a model."""

    name: str
    version: str
    installed_at: datetime | None = Field(description="Null for the version shipped with the release.")
    active: bool
    previous: bool = Field(description="True if a rollback would activate this version.")
    shadow_since: datetime | None = Field(description="The start of shadow mode, or null if it is not the candidate.")
    training_data: list[str]
    patients: int = Field(description="The number of site patients in the training data.")
    accuracy: dict[str, JsonValue]

    @classmethod
    def from_bundle_info(cls, bundle_info: BundleInfo) -> ModelView:
        return cls.model_validate(
            dict(bundle_info.manifest) | vars(bundle_info) | {"patients": len(bundle_info.manifest.patients)}
        )


class ModelList(BaseModel):
    models: list[ModelView]


class ModelVersionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: str = Field(max_length=64, description="A bundle version, or `shipped`.")


class ShadowRequest(ModelVersionRequest):
    days: float = Field(0, ge=0, le=36_500, description="The number of past days whose jobs are also processed.")


@router.get("/models")
def list_models(_: AdminCaller, context: ContextDependency) -> ModelList:
    """List all versions of each model, starting with the shipped version."""
    bundle_infos = bundles.list_bundles(context.database, context.file_store)
    return ModelList(models=list(map(ModelView.from_bundle_info, bundle_infos)))


@router.post(
    "/models",
    status_code=status.HTTP_201_CREATED,
    responses=describe_errors(409, 413, 422),
    openapi_extra={"requestBody": _ZIP_CONTENT},
)
async def install_model(request: Request, caller: AdminCaller, context: ContextDependency) -> ModelView:
    """Install a bundle without activating it. The body is a ZIP archive of the bundle directory.

    The bundle is validated and run on a sample, which takes several seconds.
    """
    with tempfile.TemporaryFile(dir=context.file_store.incoming_directory) as body:
        async for chunk in request.stream():
            await run_in_threadpool(body.write, chunk)
        return ModelView.from_bundle_info(
            await run_in_threadpool(bundle_install.install_bundle, context, caller.actor, body)
        )


@router.post("/models/{name}/activate", responses=describe_errors(400, 404, 422))
def activate_model(
    name: ModelNameParameter, body: ModelVersionRequest, caller: AdminCaller, context: ContextDependency
) -> ModelView:
    """Activate a version. All workers on all hosts use it from their next job. Existing results are not changed."""
    return ModelView.from_bundle_info(
        bundles.activate_bundle(context.database, context.file_store, caller.actor, name, body.version)
    )


@router.post("/models/{name}/roll-back", responses=describe_errors(404, 409, 422))
def roll_back_model(name: ModelNameParameter, caller: AdminCaller, context: ContextDependency) -> ModelView:
    """Undo the last activation."""
    return ModelView.from_bundle_info(
        bundles.roll_back_activation(context.database, context.file_store, caller.actor, name)
    )


@router.put("/models/{name}/shadow", responses=describe_errors(400, 404, 409, 422))
def start_shadow(
    name: ModelNameParameter, body: ShadowRequest, caller: AdminCaller, context: ContextDependency
) -> ModelView:
    """Run a version on new studies without sending its results. It replaces the current candidate."""
    return ModelView.from_bundle_info(
        bundles.start_shadow(context.database, context.file_store, caller.actor, name, body.version, body.days)
    )


@router.delete("/models/{name}/shadow", status_code=status.HTTP_204_NO_CONTENT, responses=describe_errors(404, 409))
def stop_shadow(name: ModelNameParameter, caller: AdminCaller, database: DatabaseDependency) -> None:
    """Stop running the candidate version."""
    bundles.stop_shadow(database, caller.actor, name)


@router.get("/models/{name}/comparison", responses=describe_errors(404))
def compare_models(
    name: ModelNameParameter, scope: Annotated[ComparisonScope, Query()], _: AdminCaller, context: ContextDependency
) -> ModelComparison:
    """Compare the candidate with the active model, and both with the reviews, in total and per week."""
    return model_comparison.compare_models(context, name, scope)


@router.get("/models/{name}/report", response_class=HTMLResponse, responses=describe_errors(404, 409))
def evaluate_model(
    name: ModelNameParameter,
    scope: Annotated[ComparisonScope, Query()],
    caller: AdminCaller,
    context: ContextDependency,
    audit_logger: AuditLoggerDependency,
) -> HTMLResponse:
    """Return the `kneemetry evaluate` report against the reviews, for the candidate `version` or the active model."""
    from kneemetry.evaluation.html_report import CONTENT_SECURITY_POLICY

    html = model_comparison.render_review_report(context, audit_logger, caller.actor, name, scope)
    return HTMLResponse(html, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})


@router.get("/data-set", response_class=StreamingResponse, responses={200: _ZIP_CONTENT})
def export_data_set(
    selection: Annotated[ExportSelection, Query()], caller: AdminCaller, context: ContextDependency
) -> StreamingResponse:
    """Export approved reviews as a de-identified data set in a ZIP archive. `left-out.txt` lists the excluded jobs."""
    headers = {"Content-Disposition": 'attachment; filename="data-set.zip"'}
    archive = DataSetExporter(context, caller.actor, selection).stream_archive()
    return StreamingResponse(archive, 200, headers, "application/zip")
