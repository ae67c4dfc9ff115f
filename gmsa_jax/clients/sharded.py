"""Divides a client's requests among several hosts."""

from collections.abc import Sequence

from gmsa_jax.chat import Tools
from gmsa_jax.clients.base import Chat, Completion, ModelClient, Schema, bind_request
from gmsa_jax.core import hosts
from gmsa_jax.generate.sampling import Sampling


class ShardedClient:
    """Every host passes the same chats and gets all the replies, but each chat is sent by one host only.

    Args:
        client: This host's client.
    """

    def __init__(self, client: ModelClient) -> None:
        self._client = client

    def complete(
        self, chats: Sequence[Chat], sampling: Sampling, schema: Schema = None, tools: Tools = None
    ) -> list[Completion]:
        """See `ModelClient.complete`."""
        request_replies = bind_request(self._client, sampling, schema, tools)
        with hosts.synchronize_hosts():
            replies = request_replies([chats[index] for index in hosts.get_host_shard(len(chats))])
        shards = hosts.all_gather([reply.to_dict() for reply in replies])
        return [Completion.from_dict(data) for shard in shards for data in shard]
