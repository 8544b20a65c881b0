"""The list of readers."""

from finetune.data.readers.base import Reader
from finetune.data.readers.folders import FolderReader
from finetune.data.readers.shards import ShardReader
from finetune.data.readers.tables.reader import TableReader
from finetune.data.readers.torch_datasets import DatasetReader

# The first reader that matches a source reads it, so specific readers go before general ones. For example, a folder
# of shards is also a folder, and a DataFrame can be indexed like a Dataset.
READERS: list[type[Reader]] = [
    ShardReader,
    TableReader,
    FolderReader,
    DatasetReader,
]
