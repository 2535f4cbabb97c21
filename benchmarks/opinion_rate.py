"""What a second opinion costs a ResNet-50 service, over HTTP on `photos/`.

ImageNet's data has too few images of a class for one, so the model is fine-tuned on `steel`.
"""

from benchmarks.contenders import ours
from benchmarks.own_models import ARCHITECTURE, fine_tune
from benchmarks.recipes import sircplus
from benchmarks.serving import Race, report, started
from benchmarks.workspace import arguments
from sircplus.bundle.reading import read_manifest
from sircplus.images.files import walk_images


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4)
    given = parser.parse_args()
    task, checkpoint = given.data / "steel", given.work / "steel.safetensors"
    if not checkpoint.exists():
        fine_tune(task / "train", checkpoint)
    shared = [f"--model=timm:{ARCHITECTURE}", f"--checkpoint={checkpoint}"]
    shared += [f"--train={task / 'train'}", f"--val={task / 'val'}", f"--device={given.device}"]
    shared += ["--input-size=224", "--resize=256", "--no-bgr"]
    shared += ["--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225"]
    field = []
    for name, options in {"alone": [], "second-opinion": ["--second-opinion=auto"]}.items():
        bundle = given.work / f"steel-resnet50-{name}-{given.device}"
        if not bundle.exists():
            sircplus("calibrate", *shared, *options, f"--out={bundle}")
        manifest = read_manifest(bundle)
        assert bool(manifest.second_opinion) == bool(options), "it was dropped"
        served = manifest.variants(manifest.operating_points[manifest.fastest_precision])[-1]
        graphs = [served.graph, *([served.opinion.graph] if served.opinion else [])]
        field.append(ours(" and ".join(graphs), bundle, given.device))
    images = [path.read_bytes() for path in walk_images(given.data / "photos")]
    with started(field, images[0]):
        results = Race(given.rounds, given.seconds).run(field, images, (1, 8))
        report("ResNet-50", results, field, field[:1])


if __name__ == "__main__":
    main()
