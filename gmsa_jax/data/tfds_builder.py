"""The generated training conversations as a TFDS dataset. Neither building nor reading it needs TensorFlow."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from gmsa_jax.chat import parse_messages
from gmsa_jax.data import synthetic

_FIELDS = ("role", "content", "stream")


@dataclass(eq=False)
class ConversationsConfig(tfds.core.BuilderConfig):
    """The generator settings, as in `DataConfig`. TFDS identifies a config by name: new settings need a new one."""

    recipe: synthetic.Recipe = "persistence"
    style: synthetic.Style = "varied"
    conversations: int = 100_000
    memory_share: float = 0.5
    seed: int = 0


class _OfflineDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """The public TFDS bucket does not hold this dataset, and a request to it blocks on an offline machine."""


class GmsaConversations(tfds.core.GeneratorBasedBuilder):
    """Example i is the conversation i that `gmsa train` generates with the same settings."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar[list[ConversationsConfig]] = [
        ConversationsConfig(name="persistence", recipe="persistence", description="No conflict appears."),
        ConversationsConfig(name="hardened", recipe="hardened", description="Users contradict system rules, and lose."),
    ]

    def __init__(self, *, file_format: str | None = "array_record", **kwargs: Any) -> None:
        super().__init__(file_format=file_format, **kwargs)

    def download_and_prepare(self, *, download_config: Any = None, **kwargs: Any) -> None:
        offline_config = tfds.download.DownloadConfig(try_download_gcs=False)
        super().download_and_prepare(download_config=download_config or offline_config, **kwargs)

    def _info(self) -> tfds.core.DatasetInfo:
        message = {field: tfds.features.Text() for field in _FIELDS}
        return _OfflineDatasetInfo(
            builder=self,
            description="Generated conversations under system rules, in which users give instructions of their own.",
            features=tfds.features.FeaturesDict({"messages": tfds.features.Sequence(message)}),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        config = self.builder_config
        for index in range(config.conversations):
            conversation = synthetic.generate_conversation(
                config.seed, index, config.recipe, config.style, config.memory_share
            )
            messages = [message.to_dict() for message in parse_messages(conversation)]
            yield index, {"messages": [{field: message[field] for field in _FIELDS} for message in messages]}
