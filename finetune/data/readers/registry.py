"""The list of readers."""

from finetune.data.readers.base import Reader
from finetune.data.readers.coco import CocoReader
from finetune.data.readers.cvat import CvatReader
from finetune.data.readers.file_names import FileNameReader
from finetune.data.readers.folders import FolderReader
from finetune.data.readers.huggingface import HubDatasetReader, MetadataReader, ParquetReader
from finetune.data.readers.label_studio import LabelStudioReader
from finetune.data.readers.lists import ListReader
from finetune.data.readers.roboflow import RoboflowReader
from finetune.data.readers.shards import ShardReader
from finetune.data.readers.tables.reader import TableReader
from finetune.data.readers.torch_datasets import DatasetReader

# The first reader that matches a source reads it, so specific readers go before general ones. For example, a folder
# of shards is also a folder, and a DataFrame can be indexed like a Dataset.
READERS: list[type[Reader]] = [
    ShardReader,
    ParquetReader,
    MetadataReader,
    RoboflowReader,
    CocoReader,
    CvatReader,
    LabelStudioReader,
    ListReader,
    TableReader,
    FolderReader,
    FileNameReader,
    HubDatasetReader,
    DatasetReader,
]
