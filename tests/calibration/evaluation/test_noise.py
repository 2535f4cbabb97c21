import numpy as np
from scipy.stats import chi2, norm

from sircplus_calibration.evaluation.image_sets import noise_image


def test_it_repeats_and_follows_the_papers_recipe():
    images = np.stack([noise_image(index) for index in range(200)])
    assert images.shape == (200, 256, 256, 3)
    assert (images[7] == np.asarray(noise_image(7))).all()
    assert abs(images.mean() - 127.5) < 1

    # σ is a squared unit Gaussian, and half the values lie within 0.67σ of the mean.
    sample = images[:, ::4, ::4] / 255
    faint = np.median(np.abs(sample - 0.5), axis=(1, 2, 3)) < 0.1 * norm.ppf(0.75)
    assert abs(faint.mean() - chi2.cdf(0.1, 1)) < 0.09

    # Enlarged from widths of 2 to 256, neighbours run from alike to independent.
    rows = images[~faint, ::16].astype(float)
    alike = [np.corrcoef(r[:, :-1].ravel(), r[:, 1:].ravel())[0, 1] for r in rows]
    assert min(alike) < 0.2 < 0.98 < max(alike)
