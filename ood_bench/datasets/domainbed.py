"""PACS, VLCS and DomainBed's other image collections, with their noisy forms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from ood_bench.core.errors import UserError
from ood_bench.datasets.base import register_dataset
from ood_bench.datasets.image_folders import Example, ImageDataset, class_folders
from ood_bench.datasets.listing import subfolders
from ood_bench.datasets.origin import Download, Origin, unpack_or_copy

PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
VLCS_CLASSES = ("bird", "car", "chair", "dog", "person")
NOISE_OF_INCO_PAPER = {"noise": [0.0, 0.2, 0.4, 0.6]}


@dataclass
class Collection(ImageDataset):
    """`domain/class/image` with known domains, so that a wrong name fails before any download."""

    domains: ClassVar[tuple[str, ...]]

    def domain_names(self) -> list[str]:
        return list(self.domains)

    def list_examples(self) -> list[Example]:
        root = self.root()
        examples = [example for domain in self.domains for example in self.examples_of(root, domain)]
        if missing := set(self.domains) - {example.domain for example in examples}:
            raise UserError(f"{root} has no images of {', '.join(sorted(missing))}.")
        return examples

    def examples_of(self, root: Path, domain: str) -> list[Example]:
        spellings = (domain.lower(), domain.lower().replace(" ", "_"))
        folders = [folder for folder in subfolders(root) if folder.name.lower() in spellings]
        return [example for folder in folders[:1] for example in class_folders(folder, domain)]


def _convert_pacs(files: Sequence[Path], folder: Path) -> None:
    """Writes the Parquet copy's images out as the usual folders, byte for byte."""
    if files[0].suffix != ".parquet":
        return unpack_or_copy(files, folder)
    from pyarrow.parquet import ParquetFile

    for batch in ParquetFile(files[0]).iter_batches(512):
        for row in batch.to_pylist():
            file = (
                folder
                / Path(row["domain"]).name
                / PACS_CLASSES[row["label"]]
                / Path(row["image"]["path"]).name
            )
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("xb") as stream:
                stream.write(row["image"]["bytes"])


@register_dataset("PACS")
@dataclass
class PACS(Collection):
    """Seven classes in four styles (Li et al., 2017)."""

    domains = ("art_painting", "cartoon", "photo", "sketch")
    origin = Origin(
        ("PACS", "kfold", "pacs_data"),
        ("art_painting/",),
        (
            Download.from_hugging_face(
                "flwrlabs/pacs",
                "394113073258ead631f617d2e13bb377c0715c4b",
                "data/train-00000-of-00001.parquet",
                "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
            ),
        ),
        _convert_pacs,
    )


@register_dataset("NoisyPACS")
@dataclass
class NoisyPACS(PACS):
    """PACS with Gaussian noise of 0, 0.2, 0.4 and 0.6 by domain."""

    defaults = NOISE_OF_INCO_PAPER


@register_dataset("VLCS")
@dataclass
class VLCS(Collection):
    """Five classes from four photo collections (Fang et al., 2013)."""

    domains = ("Caltech101", "LabelMe", "SUN09", "VOC2007")
    origin = Origin(
        ("VLCS",),
        ("Caltech101/", "CALTECH/"),
        (
            Download(
                "https://drive.usercontent.google.com/download?id=1skwblH1_okBwxWxmRsp9_qi15hyPpxg8&confirm=t",
                "md5:8870171eba660927d9668f4e515928e4",
                "VLCS.tar.gz",
            ),
        ),
    )

    def examples_of(self, root: Path, domain: str) -> list[Example]:
        if not (root / "CALTECH").is_dir():
            return super().examples_of(root, domain)
        # The 227-pixel edition numbers its classes, and `full` repeats `train` and `crossval`.
        folder = root / ("CALTECH", "LABELME", "SUN", "PASCAL")[self.domains.index(domain)]
        examples = [example for part in ("full", "test") for example in class_folders(folder / part, domain)]
        return [replace(example, label=VLCS_CLASSES[int(example.label)]) for example in examples]


@register_dataset("NoisyVLCS")
@dataclass
class NoisyVLCS(VLCS):
    """VLCS with Gaussian noise of 0, 0.2, 0.4 and 0.6 by domain."""

    defaults = NOISE_OF_INCO_PAPER


@register_dataset("OfficeHome")
@dataclass
class OfficeHome(Collection):
    """65 everyday objects in four styles (Venkateswara et al., 2017)."""

    domains = ("Art", "Clipart", "Product", "Real World")
    origin = Origin(("office_home", "OfficeHome", "OfficeHomeDataset_10072016"), ("Clipart/",))


@register_dataset("TerraIncognita")
@dataclass
class TerraIncognita(Collection):
    """Animals at four camera traps (Beery et al., 2018)."""

    domains = ("location_100", "location_38", "location_43", "location_46")
    origin = Origin(("terra_incognita", "TerraIncognita"), ("location_100/",))


@register_dataset("DomainNet")
@dataclass
class DomainNet(Collection):
    """345 classes in six styles (Peng et al., 2019)."""

    domains = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
    defaults = {"checkpoint_freq": 1000}
    origin = Origin(("domain_net", "DomainNet"), ("infograph/",))
