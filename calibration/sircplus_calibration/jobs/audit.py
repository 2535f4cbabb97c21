"""The audit job, from a labelled review folder to the error in production."""

from sircplus.errors import UsageError
from sircplus.review.estimates import is_wrong
from sircplus.review.folder import Review
from sircplus_calibration.data.review_folder import read_review
from sircplus_calibration.evaluation import production
from sircplus_calibration.evaluation.outputs import check_outputs, write_outputs
from sircplus_calibration.evaluation.production import Audit
from sircplus_calibration.jobs.arguments import takes
from sircplus_calibration.options import AuditOptions
from sircplus_calibration.report.page import render


@takes(AuditOptions)
def audit(options: AuditOptions) -> Audit:
    """Estimate how many accepted answers are wrong, and how much traffic is of no class.

    The options are those of `sircplus audit`.

        audit("review", labels="labels.csv").accepted_error
    """
    if options.labels and options.labels.resolve() in [file.resolve() for file in options.outputs]:
        raise UsageError(f"{options.labels} holds the labels. Write the results to another file.")
    check_outputs(options)
    review = read_review(options.folder, **options.reading)
    volunteered = [image for image in review.images if image.label and image.label.volunteered]
    found = Audit.of(
        review.images,
        review.missed,
        stored=len(review.images),
        waiting=sum(not image.reviewed for image in review.images),
        volunteered=len(volunteered),
        volunteered_wrong=sum(map(is_wrong, volunteered)),
        labels_without_image=review.labels_without_image,
        warnings=_warnings(review),
        bundles=production.by_bundle(review, options.max_error),
        classes=production.by_class(review),
        periods=production.by_period(review),
    )
    write_outputs(options, found, lambda: render("audit.html", audit=found))
    return found


def _warnings(review: Review) -> list[str]:
    found = []
    if review.missed:
        found.append(
            f"The folder missed about {sum(gap.answers for gap in review.missed):,.0f} answers: it "
            "was full or could not be written, or a share was 0. The intervals allow for them."
        )
    if unnoted := sorted({image.bundle_id for image in review.images} - review.bundles.keys()):
        found.append(
            f"The folder has no note of bundle {', '.join(unnoted)}: sircplus 0.1 wrote it, or it "
            "was copied without its hidden files. If it was ever full, these figures say nothing "
            "of that time."
        )
    if damaged := review.damaged:
        found.append(f"{len(damaged):,} damaged files were left out, such as {damaged[0]}.")
    return found
