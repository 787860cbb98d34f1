"""Download the artifacts of a batch's jobs, each into a folder of its own."""

from pathlib import Path

from sandfleet import Client, Forbidden, NotFound, Undelivered

from ..console.output import notice
from .plan import BatchPlan, job_label
from .results import ResultsFile


def download_artifacts(fleet: Client, plan: BatchPlan, results: ResultsFile, folder: Path) -> bool:
    """Returns whether all arrived. One that does not is no reason to leave out the others."""
    whole = True
    for item, result in results.read(results.with_reruns(plan.in_order())):
        if result and result["artifacts"]:
            label = job_label(item.place, result.get("name")) + f".{item.repeat}" * (plan.repeat > 1)
            label += f"#rerun{item.rerun}" * bool(item.rerun)
            try:
                fleet.job(item.job_id).download(folder / label)
            except (Undelivered, Forbidden, NotFound) as error:
                notice(f"{label}: {error}")
                whole = False
    return whole
