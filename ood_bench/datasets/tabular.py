"""The Decorr paper's four real tables."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from ood_bench.core.devices import generator
from ood_bench.core.errors import UserError
from ood_bench.datasets.base import Dataset, register_dataset
from ood_bench.datasets.listing import fingerprint_files
from ood_bench.datasets.origin import Download, Origin, unpack_or_copy
from ood_bench.datasets.source import Source
from ood_bench.datasets.table_encoder import Column, Encoder
from ood_bench.datasets.table_reader import TableReader

UCI = "https://archive.ics.uci.edu/static/public"
REX = (
    "https://raw.githubusercontent.com/capybaralet/REx_code_release/"
    "47dfb3a2f93a195389a9c933a66482eee455c720/finance_experiments/data"
)
STOCKS = (
    "https://raw.githubusercontent.com/Nikhilkohli1/Stock-Prediction-Portfolio-Optimization/"
    "e02ae64970cf0832efd6958916d8e213cd5704e9/Streamlit%20Web%20App/Stock%20Data"
)
SHA256_OF_ADULT = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
}
SHA256_OF_OCCUPANCY = {
    "Occupancy_Estimation.csv": "c090ee5c94b61762bfec9d22767864490b51030f98cca030f02822468db25d9c",
}
SHA256_OF_YEAR = {
    2014: "0395ad0e3aec41cb6d7bce36f60d00fc1b65679a55e1ed68d579f8ac5e3c298b",
    2015: "98e65b2bc0d18588c0b420d284fb9ed0d9950313b7557c4b5649cdb74d155f77",
    2016: "ae316e4beca4c7ffd4dbbdc71ae914e9e64622127a6594c904285ffb86241ab4",
    2017: "628d5eda85df902395998d98d61ab9ce43c2df9388f28344ddd1896726dc967e",
    2018: "a97dda8776f93c84b4f5e6b657fa721e6be5dc70a1585d93995115ae219e63a1",
}
SHA256_OF_TICKER = {
    "AAPL": "1ae16dfeb4b36091c891469f5b442d73e79ec490dceaf413ac095327c3548a5e",
    "AMZN": "c41fcddadec09df9a43186ed8290c39ba9d20f85eb1f7978238856c52cc09647",
    "FB": "03c8fdddb4f93218565f2f5aea245d8be24345369a84d286b6fdc8eeb8e1decb",
    "GE": "c9beee561418205a57c8c4eeff32e3f24fa04e439fc0178e4cbe4c44ac606fc2",
    "GOOGL": "5815610651c2a1b564bad610447478ffc3fde4b7f963f9686497e741b14c896d",
    "GS": "fd6db20dc77e62f30f46a0ba1028d62b1733d05c4d9a58317b7b64ad49acd43e",
    "IBM": "b4cb742030f399cdb4e4188a8adbda62eae7f623f355e14699dc6704405bff43",
    "JPM": "54aa618f1570d9d8ded0c9cbb9af1652138bf0d8d5d62cfb10f55bc7f9514002",
    "MSFT": "9aa76cff5826c1982a8b2a6638af447f8e7c0c1e8483255b8b021d505387e550",
    "TSLA": "d92fb8b2758841d7cf7322b5b936ffc58af319c54bde20763e99eb951392a790",
}
ADULT_COLUMNS = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country income"
)
ADULT_NUMBERS = ("age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week")
ADULT_INDICATORS = {"race": "White", "sex": "Male"}

Year = Annotated[int, Field(ge=min(SHA256_OF_YEAR), le=max(SHA256_OF_YEAR))]


def _from_uci(path: str) -> Download:
    """The checksum of the zip is unknown, so `_unpack_checked` checks the files in it."""
    return Download(f"{UCI}/{path}", None, Path(path).name)


def _unpack_checked(checksums: Mapping[str, str], files: Sequence[Path], folder: Path) -> None:
    unpack_or_copy(files, folder)
    for name, checksum in checksums.items():
        if not any(sha256(file.read_bytes()).hexdigest() == checksum for file in folder.rglob(name)):
            raise UserError(
                f"{files[0].name} does not hold the published {name}: it is absent or its checksum is wrong. "
                "To use a copy of your own, unpack it and give its folder as --data_dir."
            )


def _complete_numbers(table: TableReader, name: str) -> np.ndarray:
    values = table.numbers(name)
    if np.isnan(values).any():
        raise table.fault(name, np.isnan(values), "is not in the published file.")
    return values


def _encoded(frame: pd.DataFrame, encoder: Encoder, labels: Any, domain: Any, **others: Any) -> Source:
    labels, domain = torch.tensor(labels), torch.tensor(domain).long()
    labels = labels.float() if labels.is_floating_point() else labels.long()
    return Source(frame, labels, domain, encode=partial(encoder.encode, frame), **others)


@dataclass
class PublishedTable(Dataset):
    recipe = "decorr-tabular"
    # A tenth of the paper's steps, and of the recipe's warm-up.
    defaults = {
        "steps": 2000,
        "hparams": {"warmup_steps": 100},
        "search": {"warmup_steps": ["uniform", 50, 500]},
    }

    @abstractmethod
    def files(self) -> list[Path]: ...

    def fingerprint(self) -> str:
        return fingerprint_files(self.files())


@register_dataset("Adult")
@dataclass
class Adult(PublishedTable):
    """Census incomes, split so that race or sex predicts them better in training than in the test."""

    bias_column: Literal["race", "sex"] = "race"
    bias_alpha: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The paper's α: the share of rows against the bias that training gets. Of the others it gets 0.9."""

    origin = Origin(
        ("adult",),
        ("adult.data",),
        (_from_uci("2/adult.zip"),),
        partial(_unpack_checked, SHA256_OF_ADULT),
    )

    def files(self) -> list[Path]:
        return [self.root() / name for name in SHA256_OF_ADULT]

    def domain_names(self) -> list[str]:
        return [*(("non_white", "white") if self.bias_column == "race" else ("female", "male")), "test"]

    def class_names(self) -> list[str]:
        return ["<=50K", ">50K"]

    @cached_property
    def _content(self) -> tuple[pd.DataFrame, Encoder, np.ndarray]:
        parts = [pd.read_csv(file, names=ADULT_COLUMNS.split(), comment="|") for file in self.files()]
        table = TableReader.of_frame(pd.concat(parts), f"the files in {self.root()}")
        encoder = Encoder(
            [Column(name, "number") for name in ADULT_NUMBERS]
            + [Column(name, "category", value) for name, value in ADULT_INDICATORS.items()]
        )
        # The test file's labels end in a full stop.
        return table.frame(encoder.kinds), encoder, table.required_text("income").isin([">50K", ">50K."])

    def load(self, trial_seed: int, test_envs: Sequence[str]) -> Source:
        frame, encoder, is_rich = self._content
        domain = (frame[self.bias_column] == ADULT_INDICATORS[self.bias_column]).to_numpy().astype(int)
        group = torch.tensor(2 * domain + is_rich)
        for index, share in enumerate((0.9, self.bias_alpha, self.bias_alpha, 0.9)):
            rows = (group == index).nonzero()[:, 0]
            order = torch.randperm(len(rows), generator=generator(trial_seed, "deal", index))
            domain[rows[order[round(share * len(rows)) :]].numpy()] = 2
        names = [f"{who} {income}" for who in self.domain_names()[:2] for income in self.class_names()]
        return _encoded(frame, encoder, is_rich, domain, group=group, group_names=names)


@register_dataset("Occupancy")
@dataclass
class Occupancy(PublishedTable):
    """The number of people in a room, from its sensors. December trains and January tests."""

    origin = Origin(
        ("occupancy", "room+occupancy+estimation"),
        tuple(SHA256_OF_OCCUPANCY),
        (_from_uci("864/room+occupancy+estimation.zip"),),
        partial(_unpack_checked, SHA256_OF_OCCUPANCY),
    )
    defaults = PublishedTable.defaults | {"n_envs": 3}

    def files(self) -> list[Path]:
        return [self.root() / name for name in SHA256_OF_OCCUPANCY]

    def domain_names(self) -> list[str]:
        return ["dec_22", "dec_23", "dec_24_to_26", "january"]

    def class_names(self) -> list[str]:
        return []

    @cached_property
    def _source(self) -> Source:
        target = "Room_Occupancy_Count"
        table = TableReader.of_file(self.files()[0], target)
        sensors = [Column(name, "number") for name in table.names if name not in ("Date", "Time", target)]
        encoder = Encoder([Column("Time", "time"), *sensors])
        starts = np.array(["2017-12-23", "2017-12-24", "2018-01-01"], dtype="datetime64[D]").astype(float)
        domain = np.searchsorted(starts, table.days("Date", "date"), side="right")
        return _encoded(table.frame(encoder.kinds), encoder, _complete_numbers(table, target), domain)

    def load(self, trial_seed: int, test_envs: Sequence[str]) -> Source:
        return self._source


@register_dataset("FinancialIndicators")
@dataclass
class FinancialIndicators(PublishedTable):
    """Whether a US stock rises in the next year, from 37 figures of its annual report, 2014 to 2018."""

    train_years: list[Year] | None = None
    """By default, all that neither validate nor test."""
    validation_year: Year = 2017

    origin = Origin(
        ("financial_indicators_rex", "financial_indicators"),
        ("2014_clean.csv",),
        tuple(
            Download(f"{REX}/{year}_clean.csv", f"sha256:{checksum}", f"{year}_clean.csv")
            for year, checksum in SHA256_OF_YEAR.items()
        ),
    )

    def files(self) -> list[Path]:
        root = self.root()
        return [root / f"{year}_clean.csv" for year in SHA256_OF_YEAR]

    def domain_names(self) -> list[str]:
        return list(map(str, SHA256_OF_YEAR))

    def class_names(self) -> list[str]:
        return ["falls", "rises"]

    def validation_envs(self) -> list[str]:
        return [str(self.validation_year)]

    def default_test_envs(self) -> list[str]:
        taken = [self.validation_year, *(self.train_years or [])]
        others = [str(year) for year in SHA256_OF_YEAR if year not in taken]
        return others if self.train_years else others[-1:]

    def spell_test_envs(self, given: Sequence[str | int] | None) -> list[str]:
        tested = super().spell_test_envs(given)
        years = [self.validation_year, *(self.train_years or []), *map(int, tested)]
        if (
            not tested
            or len(set(years)) < len(years)
            or (self.train_years and len(years) < len(SHA256_OF_YEAR))
        ):
            raise UserError(
                f"Each year from 2014 to 2018 needs one role, and one year must test; got train_years "
                f"{self.train_years}, validation_year {self.validation_year} and test years {tested}."
            )
        return tested

    @cached_property
    def _source(self) -> Source:
        tables = [TableReader.of_file(file, "Class") for file in self.files()]
        # Next year's price change is the label in another form.
        names = [
            name
            for name in tables[0].names
            if all(name in table.names for table in tables)
            and name not in ("Sector", "Class")
            and "PRICE VAR" not in name
        ]
        encoder = Encoder([Column(name, "number") for name in names], refits=True)
        years: list[tuple[Tensor, Tensor]] = []
        for table in tables:
            labels = pd.Series(_complete_numbers(table, "Class")).astype(int)
            is_kept = (labels.groupby(labels).cumcount() < labels.value_counts().min()).to_numpy()
            years.append(
                (encoder(table.frame(encoder.kinds)[is_kept]), torch.tensor(labels[is_kept].to_numpy()))
            )
        source = Source.from_domains(years)
        source.encode = lambda training_rows: (source.inputs, asdict(encoder))
        return source

    def load(self, trial_seed: int, test_envs: Sequence[str]) -> Source:
        return self._source


@register_dataset("Stocks")
@dataclass
class Stocks(PublishedTable):
    """Whether one of ten US stocks closes higher tomorrow, from today's technical indicators."""

    ticker: Annotated[
        Literal["AAPL", "AMZN", "FB", "GE", "GOOGL", "GS", "IBM", "JPM", "MSFT", "TSLA"],
        BeforeValidator(lambda value: str(value).upper()),
    ] = "AAPL"

    origin = Origin(
        ("us_stock_60_features", "stocks"),
        tuple(f"{ticker}.csv" for ticker in SHA256_OF_TICKER),
        tuple(
            Download(f"{STOCKS}/{ticker}.csv", f"sha256:{checksum}", f"{ticker}.csv")
            for ticker, checksum in SHA256_OF_TICKER.items()
        ),
    )

    def files(self) -> list[Path]:
        return [self.root() / f"{self.ticker}.csv"]

    def domain_names(self) -> list[str]:
        return ["train", "validation", "test"]

    def class_names(self) -> list[str]:
        return ["not_higher", "higher"]

    def validation_envs(self) -> list[str]:
        return ["validation"]

    @cached_property
    def _source(self) -> Source:
        tomorrow = "Close_forcast"
        table = TableReader.of_file(self.files()[0], tomorrow)
        if (is_early := np.diff(table.days("Date", "date"), prepend=-np.inf) <= 0).any():
            raise table.fault("Date", is_early, "is not later than the row before it.")
        names = [name for name in table.names if name not in ("Date", "Date_col", tomorrow)]
        encoder = Encoder([Column(name, "number") for name in names])
        rises = _complete_numbers(table, tomorrow) > _complete_numbers(table, "Close(t)")
        domain = np.searchsorted(
            [len(table) * 7 // 10, len(table) * 8 // 10], range(len(table)), side="right"
        )
        return _encoded(table.frame(encoder.kinds), encoder, rises, domain)

    def load(self, trial_seed: int, test_envs: Sequence[str]) -> Source:
        return self._source
