"""Embedding images on one rank or several, and streaming the embeddings to a Parquet file."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from finetune.inference.classifier import Classifier, Embedding
from finetune.inference.image_inputs import each_image
from finetune.outputs import EMBEDDING_COLUMNS, EMBEDDING_METADATA
from finetune.utils import distributed, files

_ROWS_PER_GROUP = 1024  # only one row group is in memory at a time
_IMAGES_PER_GATHER = 256  # how many images a rank embeds before the ranks exchange their results
# A list of fixed size would say more, but pyarrow cannot read one back from Parquet if a row is null.
_COLUMN_TYPES = (pyarrow.string(), pyarrow.list_(pyarrow.float32()))
_SCHEMA = pyarrow.schema(zip(EMBEDDING_COLUMNS, _COLUMN_TYPES, strict=True), EMBEDDING_METADATA)


def embed_on_all_ranks(
    classifier: Classifier, images: Any, batch_size: int, *, features: str, engine: str
) -> Iterator[Embedding]:
    """Yield the embeddings of all images in order on every rank, while the ranks divide the work between them."""
    world_size = distributed.world_size()
    own_images = islice(each_image(images), distributed.rank(), None, world_size)
    own_embeddings = classifier._embed(own_images, batch_size, features, engine, on_all_ranks=True)
    if world_size == 1:
        yield from own_embeddings
        return
    while any(chunks := distributed.all_gather(list(islice(own_embeddings, _IMAGES_PER_GATHER)))):
        for one_of_each_rank in zip_longest(*chunks):
            yield from filter(None, one_of_each_rank)


def write_embeddings(path: Path, embeddings: Iterator[Embedding]) -> None:
    """Stream embeddings to a Parquet file atomically. That of an unreadable image is null."""
    with (
        files.atomic_write(path) as temporary,
        temporary.open("wb") as file,
        pyarrow.parquet.ParquetWriter(file, _SCHEMA, use_dictionary=False) as writer,
    ):
        while group := list(islice(embeddings, _ROWS_PER_GROUP)):
            paths = [_to_valid_text(embedding.path or "") for embedding in group]
            vectors: list[np.ndarray | None] = [embedding.vector for embedding in group]
            writer.write_table(pyarrow.table([paths, vectors], schema=_SCHEMA))


def _to_valid_text(path: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, which Parquet's strings must be."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")
