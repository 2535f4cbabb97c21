"""`sircplus retarget`"""

from sircplus_cli import options

EXAMPLE = "sircplus retarget bundle --out strict-bundle --max-error 0.05"


def retarget(
    bundle: options.BundleArgument,
    out: options.Out,
    recall: options.Recall = None,
    coverage: options.Coverage = None,
    max_error: options.MaxError = None,
) -> None:
    """Write a bundle with a new target, from the stored scores. Needs no images."""
    import sircplus_calibration
    from sircplus_cli.output.summary import print_summary

    written = sircplus_calibration.retarget(
        bundle, out=out, recall=recall, coverage=coverage, max_error=max_error
    )
    print_summary(written, out, written=True)
