"""A new kind of data source needs only a `Reader` and an entry in the list of readers."""

import json
from pathlib import Path

import pytest

from finetune.config.data import DataConfig
from finetune.data.listing import Listing
from finetune.data.readers.base import Reader
from finetune.data.readers.filesystem import is_path
from finetune.data.readers.label_values import build_listing
from finetune.data.readers.registry import READERS
from finetune.data.sources import DEFAULT_VAL_FRACTION, Sources
from finetune.errors import InputError


class ManifestReader(Reader):
    """Reads a JSON file of the form {split: {path: label}}."""

    name = "manifest"
    description = "a .manifest file"

    def matches(self, source):
        return is_path(source) and Path(source).suffix == ".manifest"

    def find_splits(self, source, request):
        return dict.fromkeys(self._load(source), source)

    def read(self, source, request) -> Listing:
        labels = self._load(source)[request.split]
        return build_listing(list(labels), list(labels.values()), key=request.key, task=request.task)

    def _load(self, source):
        return json.loads(Path(source).read_text(encoding="utf-8"))


@pytest.fixture
def manifest_reader():
    READERS.insert(0, ManifestReader)
    yield
    READERS.remove(ManifestReader)


def write_manifest(**splits):
    path = Path("photos.manifest").absolute()
    path.write_text(json.dumps(splits), encoding="utf-8")
    return str(path)


def open_sources(train, task="auto"):
    return Sources(DataConfig(train, task=task))


def test_an_added_reader_lists_its_source(manifest_reader):
    sources = open_sources(write_manifest(train={"a.jpg": "dog", "b.jpg": "cat"}))
    listing = sources.listing("train")
    assert listing.images == ["a.jpg", "b.jpg"]
    assert listing.labels == ["dog", "cat"]
    assert sources.classes == ["cat", "dog"]
    assert sources.given["val"] == DEFAULT_VAL_FRACTION


def test_an_added_reader_supplies_the_splits_inside_its_source(manifest_reader):
    path = write_manifest(train={"a.jpg": "dog", "b.jpg": "cat"}, val={"c.jpg": "cat"})
    sources = open_sources(path)
    assert sources.listing("val").images == ["c.jpg"]
    assert not sources.has("test")


def test_an_added_reader_is_told_the_task(manifest_reader):
    sources = open_sources(write_manifest(train={"a.jpg": 1.5, "b.jpg": 2}), task="regression")
    assert sources.listing("train").labels == [(1.5,), (2.0,)]


def test_an_added_reader_leaves_other_sources_to_their_readers(manifest_reader, photos):
    assert len(open_sources(photos).listing("train").images) == 42


def test_a_run_trains_on_the_source_of_an_added_reader(manifest_reader, fit, photos):
    labels = {str(path): path.parent.name for path in photos.glob("*/*")}
    outcome = fit("--data.train", write_manifest(train=labels))
    assert outcome.status == 0, outcome.err


def test_an_unknown_source_is_refused_with_the_kinds_that_are_known(manifest_reader):
    Path("photos.bin").touch()
    with pytest.raises(InputError, match=r"photos\.bin is not a known kind") as error:
        open_sources("photos.bin")
    for reader in READERS:
        assert reader.description in str(error.value)


def test_the_readers_have_different_names():
    names = {reader.name for reader in READERS}
    assert len(names) == len(READERS)
