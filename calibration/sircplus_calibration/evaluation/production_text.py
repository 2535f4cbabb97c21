"""An audit in sentences, the same on the terminal and in the report."""

from sircplus_calibration.evaluation.formatting import interval, percent
from sircplus_calibration.evaluation.production import Audit, Promise


def findings(audit: Audit) -> list[str]:
    """The headline first."""
    error, unknown = audit.accepted_error, audit.unknown_share
    lines = ["No accepted image has a reviewer's label yet, so the error is not known."]
    if error:
        lines = [
            f"{percent(error)} {interval(error)} of accepted answers are wrong, by "
            f"{audit.labelled:,} labels that stand for about {audit.accepted_answers:,} answers."
        ]
    if (seen := audit.accepted_error_seen) and interval(seen) != interval(error):
        lines.append(
            f"No label speaks for {percent(audit.unseen)} of those answers, which the folder "
            "missed or which came after the labelling. The interval lets them be all right or "
            f"all wrong; without them it is {interval(seen)}."
        )
    if audit.expected_error is not None:
        lines.append(f"`chance_right` expects {percent(audit.expected_error)} to be wrong.")
    if unknown:
        lines.append(f"{percent(unknown)} {interval(unknown)} of all images are of no class.")
    lines.append(f"{audit.waiting:,} of {audit.stored:,} stored images wait for a label.")
    if audit.volunteered:
        lines.append(
            f"Callers labelled {audit.volunteered:,} of those, {audit.volunteered_wrong:,} as "
            "mistakes. They chose which, so these labels are in no estimate."
        )
    if audit.labels_without_image:
        lines.append(f"{audit.labels_without_image:,} labels are for images that were not stored.")
    return lines


def promise_text(bundle_id: str, promise: Promise | None) -> str:
    """Whether it holds, or what would settle that."""
    if promise is None:
        return f"Bundle {bundle_id}: the folder knows of no promise. Give one with --max-error."
    if promise.labels_needed is None:
        unsettled = "More labels of accepted images are needed to tell."
    else:
        unsettled = (
            f"About {promise.labels_needed:,} more labels of accepted images would settle it, "
            "if the error stays as it is."
        )
    outcome = {
        "kept": "That promise is kept.",
        "broken": "That promise is broken.",
        "kept_where_seen": "That holds where there are labels, but too many answers have none.",
        "open": unsettled,
    }[promise.verdict]
    return f"Bundle {bundle_id} allows {percent(promise.error)} wrong. {outcome}"
